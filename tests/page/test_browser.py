"""The whole loop in real Chromium."""

import json
import re
import shutil
import zipfile

import numpy as np
import pytest
from belts import saved
from brokers import until
from browser import serving
from PIL import Image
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
        expect(page.locator("#lesson")).to_contain_text(re.compile("(found as|be called) <img"))
        assert not re.search(r"F1|--\w|ship|0\.\d", page.locator("#lesson").inner_text())
        other = opened(api.url)
        expect(other.locator("#frame-name")).to_contain_text(".png")
        while "pea" not in dict(truth[shown := other.locator("#frame-name").inner_text()]):
            other.get_by_label("Earlier frame").click()
            expect(other.locator("#frame-name")).not_to_have_text(shown)
        page.get_by_role("button", name="Accept").click()
        expect(page.locator("#outcome")).to_be_focused()
        expect(page.locator("#counts")).to_contain_text(NAME)
        expect(other.locator("#outcome")).to_contain_text("In another browser: Accepted")
        now = api(f"frames/{other.locator('#stage image').get_attribute('href')[11:-4]}")
        expect(other.locator("#stage text")).to_have_count(len(now["objects"]))
        names = sorted(one["name"] for one in now["objects"])
        until(lambda: sorted(other.locator("#stage text").all_text_contents()) == names)
        vision.classes(own_model, renamed := own_model.with_stem("x"), rename={NAME: "pea"})
        write_scenes(tmp_path / "test", 20, 1, "pea")
        assert vision.evaluate(renamed, tmp_path / "test")["classes"]["pea"]["f1"] > 0.4

        page.get_by_role("button", name="Undo").click()
        expect(other.locator("#history")).to_contain_text("Undid “Learned")
        assert own_model.read_bytes() == first
        expect(page.get_by_role("button", name="Learn")).to_be_disabled()
        page.get_by_role("button", name="Use again").click()
        expect(page.get_by_role("button", name="Learn 20 answers")).to_be_enabled()
    expect(page.locator("#trouble")).to_contain_text("cannot be reached")


def test_on_a_tablet_a_group_is_picked_and_a_box_is_moved(opened, own_model, belt_frames, tmp_path):
    (empty := tmp_path / "frames").mkdir()
    with serving(own_model, empty) as api:
        page = opened(api.url, viewport={"width": 768, "height": 1024}, has_touch=True)
        expect(page.locator("#trouble")).to_contain_text("the folder has no images yet")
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
        expect(page.locator("#learn")).to_be_in_viewport()

        # A finger draws a box that is taller than wide.
        page.get_by_text("Back to the camera").tap()
        area, finger = page.locator("#stage svg").bounding_box(), page.context.new_cdp_session(page)
        for step, kind in enumerate(["touchStart", *["touchMove"] * 8, "touchEnd"]):
            point = {"x": area["x"] + 200 + 4 * step, "y": area["y"] + 30 + 25 * step}
            finger.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point][: 9 - step]}
            )
        expect(page.locator("#editor-title")).to_have_text("What is this?")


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
        expect(page.locator(".suspects li").first).to_contain_text("brick, but it looks like bar")
        expect(page.locator("#lesson .primary")).to_contain_text("Take back")
        page.get_by_role("button", name="Discard").click()

        # Its answers stay out of the next lesson, as does a name that the operator leaves out.
        expect(page.locator("#topics")).to_contain_text("15 answers set aside")
        for box, name in ([2, 2, 30, 30], "lid"), ([60, 2, 90, 30], "cap"):
            api("answers", {"frame": last, "box": box, "name": name, "right": True})
        page.get_by_label("cap (1)").uncheck()
        page.get_by_role("button", name="Learn 1 answer").click()
        assert until(lambda: api("state")["lesson"])["names"] == ["lid"]


def a_topic(api, belt_frames):
    until(lambda: api("state")["indexed"] == 60)
    frame = api("state")["frame"]
    box = json.loads((belt_frames.parent / "truth.json").read_text())[frame["name"]][0][1]
    api("answers", {"frame": frame["frame"], "box": box, "name": "can", "right": True})
    return f"{api.url}#name=can"


def cards_of(page):
    expect(page.locator(".card:not(.busy)")).to_have_count(8)
    return page.eval_on_selector_all(".card", "cards => cards.map(one => one.object)")


def test_two_browsers_get_their_own_cards_and_take_back_only_their_own(
    opened, own_model, belt_frames
):
    with serving(own_model, belt_frames) as api:
        first, second = (opened(url) for url in [a_topic(api, belt_frames)] * 2)
        frames = [{one["frame"] for one in cards_of(page)} for page in (first, second)]
        assert not frames[0] & frames[1]
        for count, page in enumerate([second, first] * 4, 2):
            page.locator(".card:not(.busy) .good").first.click()
            expect(page.locator("#given-title")).to_contain_text(f"{count} answers")
        expect(first.locator("#worth")).to_have_text("About 51 more answers are worth giving.")
        api("answers", (settled := cards_of(second)[0]) | {"name": "can", "right": False})
        until(lambda: settled not in cards_of(second))

        before = api("lookalikes?name=can")["answers"]
        second.get_by_role("button", name="Take back my last").click()
        expect(second.locator("#given-title")).to_contain_text("9 answers")
        second.locator("#given-title").click()
        second.get_by_role("button", name="Take all of mine back").click()
        expect(first.locator("#given-title")).to_contain_text("6 answers")
        assert api("lookalikes?name=can")["answers"] == [*before[::2], before[-1]]


def test_cards_of_frames_that_are_gone_leave_after_a_restart(
    opened, own_model, belt_frames, tmp_path
):
    with serving(own_model, belt_frames) as api:
        cards_of(page := opened(a_topic(api, belt_frames)))
    (tmp_path / "none").mkdir()
    with serving(own_model, tmp_path / "none", port=api.port):
        until(lambda: page.locator(".card").count() <= 1)  # The answered frame is kept.


def test_a_source_that_goes_wrong_says_so_and_recovers(opened, own_model, belt_frames, tmp_path):
    (folder := tmp_path / "frames").mkdir()
    (folder / "a.png").write_text("no image")
    with serving(own_model, folder) as api:
        page = opened(api.url)
        expect(page.locator("#trouble")).to_contain_text("no image can be read")
        for number in range(3):
            shutil.copy2(belt_frames / f"{number}.png", folder)
        expect(page.locator("#source")).to_contain_text("all 3 frames seen")
        folder.rename(tmp_path / "away")
        expect(page.locator("#trouble")).to_contain_text("the folder is gone")
        (tmp_path / "away").rename(folder)
        expect(page.locator("#trouble")).to_be_hidden()
        expect(page.locator("#source")).to_contain_text("all 3 frames seen")

    def filmed(count):
        images = (Image.open(belt_frames / f"{number}.png") for number in range(count))
        return saved(tmp_path / "belt.mp4", enumerate(map(np.asarray, images)))

    with serving(own_model, filmed(2)) as api:
        page = opened(api.url)
        expect(page.locator("#source")).to_contain_text("all 2 frames seen")
        expect(page.locator("#counts")).to_contain_text("Passed since the start")
        filmed(5)
        expect(page.locator("#source")).to_contain_text("all 5 frames seen")


def test_with_eighty_classes_the_keys_and_the_colours_still_serve(opened, own_model, belt_frames):
    def with_many_classes(route):
        state = route.fetch().json()
        names = ["person", *(f"class {number}" for number in range(1, 80)), "helmet"]
        state["model"] |= {"classes": names, "taught": ["helmet"]}
        if state["frame"]:
            state["frame"]["objects"] = [
                {"name": name, "score": 1, "box": [4, 10, side, side]}
                for name, side in (("person", 50), ("helmet", 20))
            ]
        route.fulfill(json=state)

    with serving(own_model, belt_frames / "0.png") as api:
        (page := opened(api.url)).route("**/api/state", with_many_classes)
        expect(page.locator("#stage text")).to_have_text(["person", "helmet"])
        labels = page.locator("#stage text").all()
        assert len({one.evaluate("one => getComputedStyle(one).fill") for one in labels}) == 2
        upper, lower = (one.bounding_box() for one in labels)
        assert lower["y"] > upper["y"] + 0.8 * upper["height"]

        page.get_by_label("Correct this helmet").click()
        page.keyboard.type("  ")
        page.keyboard.press("Enter")
        expect(page.locator("#editor-error")).to_contain_text("more than spaces")
        for _ in range(3):
            page.keyboard.press("Tab")
        expect(page.locator("#nothing")).to_be_focused()
        page.locator(".movable").focus()
        for _ in range(150):
            page.keyboard.press("ArrowRight")
        box, view = (page.locator(one).bounding_box() for one in (".movable", "#editor-stage"))
        assert box["x"] + box["width"] <= view["x"] + view["width"] + 4
        page.unroute_all(behavior="wait")


def test_a_waiting_answer_about_something_else_leaves_the_notice(
    opened, own_model, belt_frames, monkeypatch
):
    monkeypatch.setattr("orthokeep.vision.discovery.groups._NOTABLE", 0)
    with serving(own_model, belt_frames) as api:
        page = opened(a_topic(api, belt_frames))
        expect(page.get_by_role("button", name="Learn 1 answer")).to_be_enabled()
        expect(page.locator("#notice")).to_be_visible()


def test_a_lesson_that_changes_nothing_cannot_be_accepted(opened, own_model, belt_frames):
    with serving(own_model, belt_frames / "0.png") as api:
        frame = until(lambda: api("state")["frame"])
        api("answers", frame["objects"][0] | {"frame": frame["frame"], "right": True})
        (page := opened(api.url)).get_by_role("button", name="Learn 1 answer").click()
        expect(page.locator("#lesson")).to_contain_text("changes nothing", timeout=180_000)
        expect(page.get_by_role("button", name="Accept")).to_have_count(0)
