import re
import runpy
from pathlib import Path

import pytest
import torch
from scenes import write_beside_a_cross, write_class_folders, write_scenes

import orthokeep

DOCS = Path(__file__).parents[1] / "docs"


def examples(page):
    return re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "page", [page.name for page in sorted(DOCS.glob("*.md")) if examples(page)]
)
def test_the_examples_run_and_their_assertions_hold(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "old", ["glass", "paper"], 2, 0)
    write_class_folders(tmp_path / "new", ["metal"], 2, 0)
    write_scenes(tmp_path / "old-boxes", 1, 0)
    write_beside_a_cross(tmp_path / "new-boxes", 1)
    for example in examples(DOCS / page):
        exec(example, {})


def test_the_readmes_three_lines_run():
    model = torch.nn.Linear(3, 1)
    names = {"orthokeep": orthokeep, "model": model, "loss": lambda model, x: model(x)[:, 0]}
    names |= {"optimizer": torch.optim.SGD(model.parameters())}
    names |= {"old_loader": [torch.randn(2, 3)], "new_loader": [torch.randn(2, 3)]}
    (example,) = examples(DOCS.parent / "README.md")
    exec(example, names)
    assert names["memory"].method == "input"


@pytest.mark.parametrize(
    "page", [*sorted(DOCS.glob("*.md")), DOCS.parent / "README.md"], ids=lambda p: p.name
)
def test_every_link_within_the_project_leads_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_own_loop_example_keeps_what_its_plain_twin_forgets():
    example = runpy.run_path(str(DOCS.parent / "examples" / "own_loop.py"))
    accuracy = example["accuracy"]
    assert accuracy(example["model"], 0, 1, 2, 3) > 0.95
    assert accuracy(example["plain"], 0, 1) < 0.5 < accuracy(example["plain"], 2, 3)
