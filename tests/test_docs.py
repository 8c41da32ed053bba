"""The manual's examples run, its commands exist, and its links lead somewhere.

Each Python block stands alone. One that needs a camera or a download is not run if the line before
it is `<!-- not run: REASON -->`, and is then only checked for bad syntax and undefined names.
"""

import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from PIL import Image
from scenes import write_beside_a_cross, write_class_folders, write_scenes

from orthokeep import vision
from orthokeep.cli import app

ROOT = Path(__file__).parents[1]
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, languages):
    """Each block's text, and whether it is marked as not to be run."""
    pattern = rf"(<!-- not run: [^\n]+ -->\n+)?```(?:{languages})\n(.*?)```"
    found = re.findall(pattern, page.read_text("utf-8"), re.DOTALL)
    return [(code, bool(mark)) for mark, code in found]


def runnable(page):
    return [code for code, marked in blocks(page, "python") if not marked]


def each_page(pages):
    return pytest.mark.parametrize("page", [*pages], ids=lambda page: page.name)


@pytest.fixture
def _example_files(tmp_path, monkeypatch):
    """Small stand-ins for the files that the examples name."""
    monkeypatch.chdir(tmp_path)
    write_class_folders(tmp_path / "old-photos", ["glass", "paper"], 2, 0)
    write_class_folders(tmp_path / "new-photos", ["metal"], 2, 0)
    write_scenes(tmp_path / "old-boxes", 1, 0)
    write_beside_a_cross(tmp_path / "new-boxes", 1)
    with Image.open("old-boxes/scene0.png") as image:
        image.save("frame.jpg")
    model = vision.load_model(ROOT / "tests" / "stored" / "model-v1.safetensors")
    model.adapter.classes[:2] = "cup", "can"
    model.save("cans.safetensors")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_example_files")
@each_page(filter(runnable, PAGES))
def test_the_examples_run_and_their_assertions_hold(page):
    if any("cans.onnx" in code for code in runnable(page)):
        vision.export("cans.safetensors", "cans.onnx")
    for code in runnable(page):
        exec(compile(code, page.name, "exec"), {})


def test_no_example_has_bad_syntax_or_an_undefined_name(tmp_path):
    for page in PAGES:
        for number, (code, _) in enumerate(blocks(page, "python"), 1):
            compile(code, page.name, "exec")
            (tmp_path / f"{page.stem}-{number}.py").write_text(code, "utf-8")
    check = [sys.executable, "-m", "ruff", "check", "--isolated", "--no-cache", "--select", "F821"]
    result = subprocess.run([*check, tmp_path], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@each_page(PAGES)
def test_every_command_and_option_that_is_shown_exists(page):
    shown = "".join(code for code, _ in blocks(page, "sh|console")).replace("\\\n", " ")
    for line in re.findall(r"^(?:\$ )?orthokeep (.*)", shown, re.MULTILINE):
        command, words = typer.main.get_command(app), shlex.split(line, comments=True)
        while hasattr(command, "commands") and not words[0].startswith("-"):
            command = command.commands[words.pop(0)]
        known = {"--help", *(name for parameter in command.params for name in parameter.opts)}
        assert {word for word in words if word.startswith("--")} <= known, line


@each_page(PAGES)
def test_every_link_within_the_project_leads_somewhere(page):
    for file, anchor in re.findall(r"]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_reference_says_what_the_code_says():
    script = runpy.run_path(str(ROOT / "docs" / "reference.py"))
    assert script["PAGE"].read_text("utf-8") == script["page"](), "run python docs/reference.py"


def test_the_own_loop_example_keeps_what_its_plain_twin_forgets():
    example = runpy.run_path(str(ROOT / "examples" / "own_loop.py"))
    accuracy = example["accuracy"]
    assert accuracy(example["model"], 0, 1, 2, 3) > 0.95
    assert accuracy(example["plain"], 0, 1) < 0.5 < accuracy(example["plain"], 2, 3)
