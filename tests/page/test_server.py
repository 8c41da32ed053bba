"""The page's routes, and what its state outlasts."""

import json
import shlex
import shutil
import sqlite3
import ssl
import subprocess
import sys
from contextlib import closing
from http.client import HTTPSConnection
from pathlib import Path

import pytest
from brokers import until
from browser import Client, serving
from PIL import Image

from orthokeep import InputError, vision
from orthokeep.page import frames
from orthokeep.page.errors import ConflictError
from orthokeep.page.station import Station
from orthokeep.page.store import Store
from orthokeep.vision.data.images import images_in, open_image
from orthokeep.vision.discovery.answers import Answer

BOX = [10.0, 10.0, 40.0, 40.0]


def one_frame(api):
    return until(lambda: api("state")["frame"])["frame"]


def station_on(model, folder, most_bytes=1e8):
    station = Station(model, model.parent / "page", most_bytes, None)
    for path in images_in(folder):
        station.see(path.name, open_image(path))
    return closing(station)


def learned(station):
    id = station.learn()
    until(lambda: station.lessons.current.status != "learning", 180)
    assert station.lessons.current.result, station.lessons.current.error
    return id


def detections(station, name):
    for id, own in station.index.proposals.items():
        pairs = zip(own.found.names, own.found.boxes.tolist(), strict=True)
        yield from ((id, tuple(box)) for own, box in pairs if own == name)


def test_other_sites_other_names_and_paths_get_nothing(own_model, belt_frames):
    with serving(own_model, belt_frames / "0.png") as api:
        answer = {"frame": one_frame(api), "box": BOX, "name": "can", "right": True}
        assert api.call("/", Host=f"localhost:{api.port}")[0] == 200
        assert "default-src 'self'" in api.headers["Content-Security-Policy"]
        for host in ("site.example", "127.0.0.1.site.example", "192.0.2.1", "["):
            assert api.call("/api/state", Host=host)[0] == 403
        for origin in ("http://site.example", "null", "http://127.0.0.1:1"):
            assert api.call("/api/answers", answer, Origin=origin)[0] == 403
        assert api.call("/api/answers", answer, **{"Content-Type": "text/plain"})[0] == 415
        for route in ("/static/../routes.py", "/static/%2e%2e/routes.py", "/api/frames/..%2F0.jpg"):
            assert api.call(route)[0] == 404
        for wrong in (
            {"box": [5, 5, 5, 9]},
            {"name": " "},
            {"name": "(removed) a"},
            {"right": "no"},
        ):
            assert api.call("/api/answers", answer | wrong)[0] == 400
        assert not api("state")["topics"]
        with pytest.raises(InputError, match="another orthokeep"), serving(own_model, belt_frames):
            pass


def test_beyond_loopback_it_needs_the_token_which_stays(own_model, belt_frames):
    tokens = []
    for _ in range(2):
        with serving(own_model, belt_frames / "0.png", host="0.0.0.0") as api:
            tokens.append(token := api.url.partition("?token=")[2])
            for route in ("/", "/api/state", "/?token=", f"/?token={token[:-1]}", "/?token=%C3%A9"):
                assert api.call(route)[0] == 401
            assert api.call(f"/?token={token}")[0] == 303
            cookie = api.headers["Set-Cookie"].partition(";")[0]
            assert api.call("/api/state", Cookie=cookie, Host="192.0.2.1")[0] == 200
            assert api.call("/api/state", Cookie=cookie, Host="site.example")[0] == 403
            assert api.call("/api/state", Authorization=f"Bearer {token}")[0] == 200
    assert len(tokens[0]) >= 32
    assert tokens[0] == tokens[1]


def test_answers_outlast_a_kill_and_a_second_browser(own_model, belt_frames, tmp_path):
    command = (
        sys.executable,
        "-m",
        "orthokeep",
        "serve",
        own_model,
        belt_frames / "0.png",
        "--port",
        "0",
    )
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            api = Client(server.stdout.readline().split()[-1])
            answer = {"frame": one_frame(api), "box": BOX, "name": "Disc ", "right": True}
            assert (
                (given := api("answers", answer))
                == api("answers", answer)
                == {"id": 1, "name": "disc"}
            )
            for other in ({"right": False}, {"name": "bar"}, {"replaces": 7}):
                assert api.call("/api/answers", answer | other)[0] == 409
            api("lessons", {})
            assert api.call("/api/lessons", {})[0] == 409
            assert api.call("/api/lessons/other/accept", {})[0] == 409
        finally:
            server.kill()
    (tmp_path / "none").mkdir()
    with serving(own_model, tmp_path / "none") as api:
        (kept,) = api("lookalikes?name=disc")["answers"]
        assert (kept["id"], kept["box"]) == (given["id"], BOX)
        assert "was cut off" in api("state")["lesson"]["error"]
        assert api.call(f"/api/frames/{kept['frame']}.jpg")[1][:2] == b"\xff\xd8"


def test_unconfirmed_objects_are_hidden_and_a_ready_lesson_waits_out_a_restart(
    own_model, belt_frames
):
    truth = json.loads((belt_frames.parent / "truth.json").read_text())
    with station_on(own_model, belt_frames) as station:
        pairs = [one for one in station.recent.values() if dict(truth[one.name]).keys() == {"pea"}]
        for frame in pairs:
            station.answer(frame.id, tuple(truth[frame.name][0][1]), "pea", True, None)
        answers = [*station.answers().values()]
        samples = station.samples(answers, answers, own_model.parent / "s").values()
        assert all(one.names == ("pea",) for one in samples)
        on_the_right = [any(box[0] > 40 for _, box in one.crowds) for one in samples]
        assert sum(on_the_right) >= 0.6 * len(samples) > 2
        id = learned(station)
    with station_on(own_model, own_model.parent / "page") as station:
        vision.classes(own_model, own_model, rename={"bar": "rod"})
        with pytest.raises(ConflictError, match="The model has changed"):
            station.accept(id)
        vision.undo(own_model, own_model)
        station.accept(id)
        assert (vision.load_model(own_model).classes[-1], station.waiting()) == ("pea", {})
        with pytest.raises(ConflictError, match="no longer the model's last change"):
            station.undo("another")


def test_the_download_gives_the_lesson_that_the_page_gives(own_model, belt_frames, name_at):
    with station_on(own_model, belt_frames) as station:
        truth = json.loads((belt_frames.parent / "truth.json").read_text())
        first = next(one for one in station.recent.values() if "pea" in dict(truth[one.name]))
        station.answer(first.id, tuple(dict(truth[first.name])["pea"]), "pea", True, None)
        for _ in range(25):
            frame, _, box = station.cards("me", "pea", [], [])[0]
            station.answer(
                frame, box, "pea", name_at(station.frame(frame).name, box) == "pea", None
            )
        bars = (
            one
            for one in detections(station, "bar")
            if name_at(station.frame(one[0]).name, one[1]) == "bar"
        )
        for frame, box in [*bars][:3]:
            station.answer(frame, box, "", True, None)
        samples = station.write_answers(archive := own_model.with_name("answers.zip"))
        learned(station)
        vision.learn(own_model, archive, out := own_model.with_stem("home"), force=True)
        station.accept(station.lessons.current.id)
    assert all((belt_frames / f"{one.image.stem}.png").exists() for one in samples)
    assert sum(len(one.refuted) for one in samples) >= 3
    for frame in sorted(belt_frames.iterdir())[:10]:
        there, here = (vision.load_model(one)(frame) for one in (own_model, out))
        assert there.names == here.names
        assert there.scores == pytest.approx(here.scores, abs=1e-3)


def test_with_a_certificate_it_serves_https(own_model, belt_frames, tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext")
    request += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    with (
        pytest.raises(InputError, match=r"key\.pem: not a certificate in PEM"),
        serving(own_model, belt_frames, ssl_certfile=key),
    ):
        pass
    with serving(
        own_model, belt_frames / "0.png", ssl_certfile=certificate, ssl_keyfile=key
    ) as api:
        trusting = ssl.create_default_context(cafile=certificate)
        with closing(HTTPSConnection("127.0.0.1", api.port, context=trusting)) as connection:
            connection.request("GET", "/api/state")
            assert (api.url[:6], connection.getresponse().status) == ("https:", 200)


def test_false_detections_are_unlearned(own_model, belt_frames):
    """The operator wants no bars."""
    with station_on(own_model, belt_frames) as station:
        before = {name: [*detections(station, name)] for name in ("bar", "disc")}
        for frame, box in before["bar"][:20]:
            station.answer(frame, box, "", True, None)
        station.accept(learned(station))
        while station.tidy(idle=True):
            pass
        assert len([*detections(station, "bar")]) < len(before["bar"])
        assert len([*detections(station, "disc")]) > 0.7 * len(before["disc"])


def test_an_answer_says_nothing_of_the_other_objects_in_its_frame(own_model, belt_frames, tmp_path):
    with station_on(own_model, belt_frames) as station:
        station.answer(*next(detections(station, "bar")), "", True, None)
        request, _ = station._request(station.waiting(), tmp_path / "lesson")
        assert (request.unlabelled, len(request.recent)) == (["bar", "disc"], 40)


def test_a_group_that_is_nothing_to_detect_raises_no_more_notice(
    own_model, belt_frames, monkeypatch
):
    monkeypatch.setattr("orthokeep.vision.discovery.groups._NOTABLE", 0)
    with station_on(own_model, belt_frames) as station:
        station.tidy(idle=True)
        # The largest may be all the faint proposals on the background, which have no likeness.
        place, group = min(enumerate(station.groups()), key=lambda one: len(one[1].objects))
        assert group.notable
        for one in group.objects[:8]:
            station.answer(one.frame, tuple(one.box.tolist()), "", True, None)
        assert not station.groups()[place].notable


def test_kept_frames_stay_within_their_size(own_model, belt_frames, monkeypatch):
    monkeypatch.setattr(frames, "MOST_FRAMES", 4)
    with station_on(own_model, belt_frames, 9000) as station:
        station.tidy(idle=True)
        assert len(station.index.proposals) == len(station.recent) <= 4
        assert sum(len(one.jpeg) for one in station.recent.values()) <= 9000
        store, many = (
            station.store,
            [frames.KeptFrame(str(n), "", (9, 9), bytes(4000)) for n in range(3)],
        )
        ids = [store.add(Answer(one.id, BOX, "can", True), one, None, []) for one in many[:2]]
        with pytest.raises(ConflictError, match="no room"):
            store.add(Answer("2", BOX, "can", True), many[2], None, [])
        store.mark(ids, "first")
        with pytest.warns(UserWarning, match="learned longest ago are dropped"):
            store.add(Answer("2", BOX, "can", True), many[2], None, ["first"])
        assert ([one.frame for one in store.answers(["first"]).values()], store.nbytes()) == (
            ["1", "2"],
            8000,
        )


def test_a_source_that_fails_is_shown(own_model):
    def source():
        yield Image.new("RGB", (96, 64))
        raise InputError("camera 0: cannot be read")

    with serving(own_model, source()) as api:
        assert until(lambda: api("state")["source"]["error"]) == "camera 0: cannot be read"
        assert api("state")["indexed"] == 1


@pytest.mark.parametrize("version", [1, 2])
def test_each_version_of_the_store_opens_and_a_later_one_is_refused(tmp_path, version):
    stored = Path(__file__).parents[1] / "stored" / f"answers-v{version}.sqlite"
    path = Path(shutil.copy(stored, tmp_path))
    with closing(Store(path, 1e6)) as store:
        (answer,) = store.answers([]).values()
        assert answer[1:] == ((1, 2, 7, 8), "crème", True)
        assert store.frame(answer.frame).image().size == (9, 9)
    with closing(sqlite3.connect(path)) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match=r"\.sqlite: has format version 3"):
        Store(path, 1e6)
