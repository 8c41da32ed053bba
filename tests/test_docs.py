import re
import runpy
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"


@pytest.mark.parametrize("page", ["your-model.md", "plant.md"])
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)
    exec(example, {})


def test_the_own_loop_example_keeps_what_its_plain_twin_forgets():
    example = runpy.run_path(str(DOCS.parent / "examples" / "own_loop.py"))
    accuracy = example["accuracy"]
    assert accuracy(example["model"], 0, 1, 2, 3) > 0.95
    assert accuracy(example["plain"], 0, 1) < 0.5 < accuracy(example["plain"], 2, 3)
