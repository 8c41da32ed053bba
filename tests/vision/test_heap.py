from unittest.mock import Mock

import pytest

from orthokeep.vision import heap


@pytest.mark.parametrize(("library", "expected"), [("glibc", [0, 1, 1, 2]), ("", [0, 0, 0, 0])])
def test_glibc_is_asked_to_trim_each_time_that_the_process_has_grown(
    library, expected, monkeypatch
):
    libc, resident, trims = Mock(), 0, []
    monkeypatch.setattr(heap, "_resident_bytes", lambda: resident)
    monkeypatch.setattr(heap.platform, "libc_ver", lambda: (library, ""))
    monkeypatch.setattr(heap.ctypes, "CDLL", lambda _: libc)
    trimmer = heap.HeapTrimmer()
    for megabytes in (100, 400, 500, 800):
        resident = megabytes * 10**6
        trimmer.trim_if_grown()
        trims.append(libc.malloc_trim.call_count)
    assert trims == expected
