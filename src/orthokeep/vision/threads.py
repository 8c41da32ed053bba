"""How many threads the work may use."""

import os

import loky


def thread_count() -> int:
    """As `OMP_NUM_THREADS` says, which torch and numpy follow too, or else the usable cores."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return (
        int(given) if given.isdigit() and int(given) else loky.cpu_count(only_physical_cores=True)
    )
