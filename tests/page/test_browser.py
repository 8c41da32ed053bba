"""The whole loop in real Chromium."""

import json
import re
import shutil
import zipfile

import pytest
from brokers import until
from browser import serving
from playwright.sync_api import expect, sync_playwright
from scenes import write_scenes

from orthokeep import vision

CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")
NAME = "<img src=x onerror=alert(1)>"
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="Chromium is not installed")
expect.set_options(timeout=60_000)


@pytest.fixture(scope="module")
def chromium():
    with sync_playwright() as playwright:
        yield (browser := playwright.chromium.launch(executable_path=CHROMIUM))
        browser.close()


@pytest.fixture
def opened(chromium):
    """Gives a function that opens a URL. No page may have a script error, or ask another host."""
    faults, contexts = [], []

    def opened(url, **device):
        contexts.append(chromium.new_context(**device))
        (page := contexts[-1].new_page()).on("pageerror", faults.append)
        page.on("request", lambda one: one.url.startswith(url[:17]) or faults.append(one.url))
        page.on("dialog", lambda one: one.accept() if one.type == "confirm" else faults.append(one))
        page.goto(url)
        return page

    yield opened
    for context in contexts:
        context.close()
    assert not faults


def test_notice_name_tick_learn_accept_and_undo(opened, own_model, belt_frames, name_at, tmp_path):
    first = own_model.read_bytes()
    with serving(own_model, belt_frames) as api:
        page = opened(api.url)
        expect(page.locator("#source")).to_contain_text("all 60 frames seen")
        expect(page.locator("#counts")).to_contain_text("Last 60 frames")
        expect(page.get_by_role("button", name="Learn")).to_be_disabled()
        assert api("state")["groups"]

        # A box is drawn with the mouse, on the nearest frame that has a pea.
        truth = json.loads((belt_frames.parent / "truth.json").read_text())
        while "pea" not in dict(truth[shown := page.locator("#frame-name").inner_text()]):
            page.get_by_label("Earlier frame").click()
            expect(page.locator("#frame-name")).not_to_have_text(shown)
        area = page.locator("#stage image").bounding_box()
        x0, y0, x1, y1 = (side * area["width"] / 96 for side in dict(truth[shown])["pea"])
        page.mouse.move(area["x"] + x0, area["y"] + y0)
        page.mouse.down()
        page.mouse.move(area["x"] + x1, area["y"] + y1, steps=4)
        page.mouse.up()
        page.get_by_label("Name", exact=True).fill(NAME)
        page.keyboard.press("Enter")
        expect(page.locator("#question")).to_contain_text(NAME)

        for count in range(2, 22):  # The rest is done with keys.
            if count == 10:
                page.reload()
            expect(page.locator(".card:focus:not(.busy)")).to_have_count(1)
            card = page.evaluate("document.activeElement.object")
            there = name_at(api(f"frames/{card['frame']}")["name"], card["box"])
            page.keyboard.press("y" if there == "pea" else "n")
            expect(page.locator("#given-title")).to_contain_text(f"{count} answers")
        page.keyboard.press("z")
        expect(page.get_by_role("button", name="Learn 20 answers")).to_be_enabled()

        with page.expect_download() as download:
            page.get_by_role("link", name="Download").click()
        labels = json.loads(
            zipfile.ZipFile(download.value.path()).read("annotations/instances_train.json")
        )
        (topic,) = api("state")["topics"]
        assert sum(not one["iscrowd"] for one in labels["annotations"]) == topic["right"] >= 6

        page.get_by_role("button", name="Learn").click()
        expect(page.locator("#lesson")).to_contain_text("The old model keeps detecting")
        expect(page.locator("#lesson")).to_contain_text(f"Learned {NAME} from", timeout=180_000)
        assert page.locator("#lesson .stage").count() == 6
        assert own_model.read_bytes() == first
        page.get_by_role("button", name="Accept").click()
        expect(page.locator("#counts")).to_contain_text(NAME)
        vision.classes(own_model, renamed := own_model.with_stem("x"), rename={NAME: "pea"})
        write_scenes(tmp_path / "test", 20, 1, "pea")
        assert vision.evaluate(renamed, tmp_path / "test")["classes"]["pea"]["f1"] > 0.4

        page.get_by_role("button", name="Undo").click()
        expect(page.locator("#history")).to_contain_text("no lesson yet")
        assert own_model.read_bytes() == first
        expect(page.get_by_role("button", name="Learn 20 answers")).to_be_enabled()
    expect(page.locator("#trouble")).to_contain_text("cannot be reached")


def test_on_a_tablet_a_group_is_picked_and_a_box_is_moved(opened, own_model, belt_frames, tmp_path):
    (empty := tmp_path / "frames").mkdir()
    with serving(own_model, empty) as api:
        page = opened(api.url, viewport={"width": 768, "height": 1024}, has_touch=True)
        expect(page.locator("#stage")).to_contain_text("Waiting for the first frame")
        shutil.copytree(belt_frames, empty, dirs_exist_ok=True)
        expect(page.locator("#source")).to_contain_text("all 60 frames seen")
        until(lambda: api("state")["groups"])
        page.wait_for_timeout(1500)  # for the last regrouping
        if not api("state")["new"]:
            page.get_by_text(re.compile("of less note")).tap()
        page.get_by_label("Name this object").first.tap()
        page.get_by_role("button", name="disc", exact=True).tap()
        page.get_by_role("button", name="Find look-alikes").tap()

        card = page.locator(".card").first
        before = card.evaluate("card => card.object.box")
        card.get_by_role("button", name="Move box").tap()
        for _ in range(3):
            page.keyboard.press("Shift+ArrowLeft")
        page.get_by_role("button", name="It is right like this").tap()
        expect(page.locator("#given-title")).to_contain_text("2 right")
        after = api("lookalikes?name=disc")["answers"][1]["box"]
        assert (after[:2], after[2] < before[2] - 1) == (before[:2], True)
        assert page.evaluate("document.documentElement.scrollWidth") <= 768


def test_a_harmful_lesson_shows_what_would_be_lost(opened, own_model, belt_frames):
    with serving(own_model, belt_frames) as api:
        page = opened(api.url)
        expect(page.locator("#source")).to_contain_text("all 60 frames seen")
        last = api("state")["frame"]["frame"]
        frames = (api(f"frames/{last}?step={-back}") for back in range(30))
        truth = json.loads((belt_frames.parent / "truth.json").read_text())
        objects = ((frame["frame"], *one) for frame in frames for one in truth[frame["name"]])
        for frame, _, box in [one for one in objects if one[1] == "bar"][:15]:
            api("answers", {"frame": frame, "box": box, "name": "brick", "right": True})
        page.get_by_role("button", name="Learn 15 answers").click()
        expect(page.locator("#lesson")).to_contain_text("is ready", timeout=180_000)
        expect(page.locator("#lesson")).to_contain_text("would harm")
        expect(page.locator("#lesson")).to_contain_text("now called bar, would be called brick")
        expect(page.locator(".changes img").first).not_to_have_js_property("naturalWidth", 0)
        expect(page.get_by_role("button", name="Accept anyway")).not_to_have_class("primary")
