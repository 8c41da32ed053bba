"""`twin live`, against a real broker and a real OPC UA server on loopback."""

import asyncio
import csv
import random
import shutil
import time
import warnings
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from datetime import datetime, timedelta, timezone
from threading import Event

import pytest
from asyncua import ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.validator import CertificateValidator, CertificateValidatorOptions
from asyncua.server.internal_session import InternalSession
from asyncua.server.user_managers import User, UserRole
from asyncua.sync import Server
from belts import RtspCamera, detect, film, needs_mediamtx, strip
from belts import saved as film_saved
from brokers import Broker, free_port, needs_mosquitto, until
from cryptography.x509.oid import ExtendedKeyUsageOID
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from plants import written
from small_line import PLANT

from orthokeep import InputError
from orthokeep.study import run_live
from orthokeep.twin import hand_back, run_twin
from orthokeep.twin.camera import learning
from orthokeep.twin.control import writing
from orthokeep.twin.run import shifts
from orthokeep.vision.models.model import Model

TONNES = {"feed": 7.2, "fines": 2.02, "belt": 5.18, "product": 2.25, "reject": 2.93}


def plant(folder, tag, *more):
    signals = [*(f"{name}.scale" for name in TONNES), "sorter.air"]
    tags = "".join(f'{name} = "{tag}{name}"\n' for name in signals)
    settings = "step = 30", f'step = 1\nunit = "t/h"\n[tags]\n{tags}'
    quick = (
        ("every = 10", "every = 1"),
        ("delay = 30", "delay = 2"),
        ("max = 5", "max = 5, rate = 0.1"),
    )
    return written(
        folder, PLANT, settings, *quick, ("1.2, stone = 0.8", "4.32, stone = 2.88"), *more
    )


class OverOpcua:
    tag, age = "ns=1;s=", 0

    def __init__(self, _):
        self.url, self.air = f"opc.tcp://127.0.0.1:{free_port()}", 2.0
        self.start()

    def secure(self, server):
        pass

    def start(self):
        server = Server()
        server.set_endpoint(self.url)
        self.secure(server)
        names = [*(f"{name}.scale" for name in TONNES), "sorter.air"]
        add = server.nodes.objects.add_variable
        self.nodes = {n: add(self.tag + n, f"1:{n}", self.air, ua.VariantType.Float) for n in names}
        self.nodes["shown"] = add(self.tag + "shown", "1:shown", 0.0)
        self.nodes["beat"] = add(self.tag + "beat", "1:beat", 0, ua.VariantType.Int16)
        self.nodes["auto"] = add(self.tag + "auto", "1:auto", True)
        for name in ("sorter.air", "shown", "beat"):
            self.nodes[name].set_writable()
        server.start()
        self.server = server

    def give(self, name, value):
        status = ua.StatusCode(ua.StatusCodes.BadSensorFailure if value is None else 0)
        when = datetime.now(timezone.utc) - timedelta(seconds=self.age)
        variant = ua.Variant(value or 999.0, ua.VariantType.Float)
        self.nodes[name].write_value(ua.DataValue(variant, status, SourceTimestamp=when))
        self.air = self.nodes["sorter.air"].read_value()

    def turn_to(self, air):
        self.nodes["sorter.air"].write_value(ua.Variant(air, ua.VariantType.Float))

    def permit(self, permitted):
        self.nodes["auto"].write_value(permitted)

    def got(self, name):
        return self.nodes[name].read_value()

    def close(self):
        self.server.stop()


class OverSecureOpcua(OverOpcua):
    def __init__(self, folder):
        self.folder = folder
        super().__init__(folder)

    def certified(self, name):
        key, certificate = self.folder / f"{name}.pem", self.folder / f"{name}.der"
        uses = [ExtendedKeyUsageOID.CLIENT_AUTH, ExtendedKeyUsageOID.SERVER_AUTH]
        asyncio.run(setup_self_signed_certificate(key, certificate, f"urn:{name}", name, uses, {}))
        return str(certificate), str(key)

    def secure(self, server):
        certificate, key = self.certified("plc")
        server.load_certificate(certificate)
        server.load_private_key(key)
        server.set_security_policy([ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt])
        server.aio_obj.set_certificate_validator(
            CertificateValidator(CertificateValidatorOptions.URI)
        )
        server.aio_obj.iserver.set_user_manager(self)

    def get_user(self, _, username=None, password=None, certificate=None):
        return User(UserRole.User) if (username, password) == ("me", "secret") else None


class OverMqtt:
    tag = "plc/"

    def __init__(self, folder):
        self.broker, self.values, self.permitted = Broker(folder), {"sorter.air/set": 2.0}, True
        self.url = self.broker.url
        self._connect()

    def start(self):
        self.broker.start()
        self._connect()

    def _connect(self):
        self.client = Client(CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda *call: self.values.update(
            {call[2].topic[4:]: float(call[2].payload)}
        )
        self.client.connect("127.0.0.1", self.broker.port)
        self.client.subscribe([(f"plc/{name}", 0) for name in ("sorter.air/set", "shown", "beat")])
        self.client.loop_start()

    def give(self, name, value):
        self.client.publish(self.tag + name, "Bad" if value is None else value)
        self.client.publish("plc/sorter.air", self.air)
        self.client.publish("plc/auto", str(self.permitted))

    @property
    def air(self):
        return self.values["sorter.air/set"]

    def turn_to(self, air):
        self.values["sorter.air/set"] = air

    def permit(self, permitted):
        self.permitted = permitted

    def got(self, name):
        return self.values.get(name)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()
        self.broker.close()


@contextmanager
def following(site, path, out, watched="feed", **options):
    """Gives `run(condition)`, which feeds the plant until that holds of a node's statuses."""
    statuses, stop = [], Event()

    def run(condition, bad=(), noise=0.02):
        def turn():
            assert not job.done(), job.result()
            for name, flow in TONNES.items():
                site.give(f"{name}.scale", None if name in bad else random.gauss(flow, noise))
            stop.wait(0.3)
            return condition([one for one in statuses if one.node == watched])

        statuses.clear()
        until(turn)
        return statuses

    with ThreadPoolExecutor(1) as pool:
        options |= {"stop": stop, "report": lambda _, status: statuses.append(status)}
        job = pool.submit(run_live, path, site.url, out, **options)
        try:
            yield run
        finally:
            stop.set()
        job.result()


@pytest.mark.parametrize("kind", [OverOpcua, pytest.param(OverMqtt, marks=needs_mosquitto)])
def test_it_advises_skips_bad_values_outlasts_a_restart_and_applies_when_told(
    kind, tmp_path, recwarn, monkeypatch
):
    def weighed(feed):
        return sum("scale" in one.residuals for one in feed) >= 4

    warnings.simplefilter("default")
    monkeypatch.setattr(writing, "SETTLING", 2)
    monkeypatch.setattr(shifts, "report_page", lambda *_, **__: "")
    path, out = plant(tmp_path, kind.tag), tmp_path / "out"
    with closing(kind(tmp_path)) as site:
        with following(site, path, out) as run:
            last = {one.node: one for one in run(weighed, bad=["fines"])}
            assert last["feed"].total[0] == pytest.approx(2, abs=0.15)
            assert last["fines"].total[0] == pytest.approx(0.56, abs=0.15)
            assert last["sorter"].set_points["air"] > 2.1
            site.close()
            site.start()
            run(lambda feed: weighed(feed[3:]))
        assert site.air == 2
        with (out / "totals.csv").open(encoding="utf-8-sig") as file:
            assert len([*csv.DictReader(file)]) > 7 * 8
        with following(site, path, out, apply=True) as run:
            run(lambda _: site.air > 2.05)
            assert site.air < 2.35  # at its rate, though the advice is far ahead
    said = " ".join(str(one.message) for one in recwarn)
    assert "skipping bad values of fines.scale" in said
    assert "lost " in said


def told(words):
    return lambda statuses: any(words in event.text for one in statuses for event in one.events)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [OverOpcua, pytest.param(OverMqtt, marks=needs_mosquitto)])
def test_it_yields_to_the_operator_and_to_frozen_scales_and_publishes(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "SETTLING", 2)
    monkeypatch.setattr(shifts, "report_page", lambda *_, **__: "")
    path = plant(
        tmp_path,
        kind.tag,
        ("rate = 0.1", f'rate = 0.05, permit = "{kind.tag}auto"'),
        (
            "[tags]",
            f'heartbeat = "{kind.tag}beat"\n[publish]\nfeed.flow = "{kind.tag}shown"\n[tags]',
        ),
    )
    with closing(kind(tmp_path)) as site:
        with following(site, path, tmp_path, "sorter", apply=True, publish=True) as run:
            run(lambda _: site.air > 2.02)
            site.permit(False)
            run(told("its permit is false"))
            site.turn_to(1.5)
            run(told("someone moved it"))
            site.permit(True)
            run(told("is set from 1.5 to 1.5"))
            run(told("missing or frozen"), noise=0)
            frozen = site.air
            run(lambda sorter: len(sorter) > 3, noise=0)
            assert site.air == frozen
            site.turn_to(1.25)
            run(told("someone moved it"))
            assert (site.got("shown"), site.got("beat") > 9) == (pytest.approx(7.2, abs=0.5), True)
        with following(site, path, tmp_path, "sorter", apply=True) as run:
            run(lambda sorter: len(sorter) > 6)
            assert site.air == 1.25
            hand_back(tmp_path, "sorter.air")
            run(lambda _: site.air > 1.25)
    with (tmp_path / "events.csv").open(encoding="utf-8-sig") as file:
        kinds = Counter(row["kind"] for row in csv.DictReader(file))
    assert (kinds["override"], kinds["write"] > 2, kinds["held"] > 2) == (4, True, True)


def test_opcua_finds_a_namespace_by_uri_waits_for_a_slow_server_and_skips_old_values(
    tmp_path, monkeypatch, recwarn
):
    async def slowly(*arguments):
        await asyncio.sleep(1.2 * slow.is_set())
        return await read(*arguments)

    read, slow = InternalSession.read, Event()
    monkeypatch.setattr(InternalSession, "read", slowly)
    monkeypatch.setattr(shifts, "report_page", lambda *_, **__: "")
    with closing(OverOpcua(tmp_path)) as site:
        uri = site.server.get_namespace_array()[1]
        with following(site, plant(tmp_path, f"nsu={uri};s="), tmp_path) as run:
            run(lambda feed: any(one.reading for one in feed))
            slow.set()
            time.sleep(5)
            slow.clear()
            site.age = 300
            run(lambda feed: len(feed) > 3 and not any(one.reading for one in feed[-3:]))
    said = " ".join(str(one.message) for one in recwarn)
    assert ("skipping old values of belt.scale" in said, "lost" in said) == (True, False)


def with_a_camera(folder, model, source):
    shutil.copy(model, folder / "belt.safetensors")
    camera = f'model = "belt.safetensors", classes = {{ disc = "glass" }}{source}'
    return plant(folder, OverMqtt.tag, ("delay = 2", f"delay = 2\ncamera = {{ {camera} }}"))


@pytest.fixture
def _sure_detector(monkeypatch):
    monkeypatch.setattr(Model, "__call__", lambda model, frame, **_: detect(frame, model.classes))
    monkeypatch.setattr(shifts, "report_page", lambda *_, **__: "")


@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_sure_detector")
def test_a_recorded_video_is_counted_beside_the_readings(base_model, tmp_path):
    film_saved(tmp_path / "belt.mp4", film(strip(["disc", "disc", "bar"] * 20), 10))
    (log := tmp_path / "log.csv").write_text("time,sorter.air\n0,2\n38,2\n")
    with pytest.raises(InputError, match=r"nodes\.belt\.camera\.source: is missing"):
        run_twin(with_a_camera(tmp_path, base_model, ""), tmp_path / "out", readings=log)
    path, belt = with_a_camera(tmp_path, base_model, ', source = "belt.mp4"'), []
    run_twin(path, tmp_path / "out", readings=log, report=lambda _, one: belt.append(one))
    belt = [one for one in belt if one.node == "belt" and one.filmed]
    assert {*belt[-1].flows} == {"glass", "stone"}
    assert sum(one.flows["glass"][0] for one in belt) == pytest.approx(40 * 0.02, rel=0.5)


@needs_mosquitto
@needs_mediamtx
@pytest.mark.filterwarnings("ignore")
@pytest.mark.usefixtures("_sure_detector")
def test_a_lost_stream_is_an_error_at_the_start_and_an_event_later(
    base_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(learning, "_BLIND_SECONDS", 3)
    with closing(OverMqtt(tmp_path)) as site, closing(RtspCamera(tmp_path)) as camera:
        path = with_a_camera(tmp_path, base_model, f', source = "{camera.url}"')
        with following(site, path, tmp_path, "belt") as run:
            run(lambda belt: any(one.filmed for one in belt))
            camera.close()
            run(told("belt.camera gets no frames"))
        with pytest.raises(InputError, match=r"camera\.source: rtsp://.*cannot be read"):
            run_live(path, site.url, tmp_path)


@pytest.mark.filterwarnings("ignore")
def test_a_tag_that_the_server_lacks_and_a_server_that_is_down_are_named(tmp_path):
    with closing(OverOpcua(tmp_path)) as site, pytest.raises(InputError, match="has no variable"):
        run_live(plant(tmp_path, "ns=1;s=x"), site.url, tmp_path)
    with pytest.raises(InputError, match=r"opc.tcp://127.0.0.1:\d+: ") as refusal:
        run_live(plant(tmp_path, "ns=1;s="), site.url.replace("//", "//me:secret@"), tmp_path)
    assert "secret" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore")
def test_it_logs_in_over_an_encrypted_link(tmp_path, monkeypatch):
    monkeypatch.setattr(shifts, "report_page", lambda *_, **__: "")
    path = plant(tmp_path, OverOpcua.tag)
    with closing(OverSecureOpcua(tmp_path)) as site:
        site.url = site.url.replace("//", "//me@")
        security = ",".join(["Basic256Sha256", "SignAndEncrypt", *site.certified("twin")])
        monkeypatch.setenv("ORTHOKEEP_OPCUA_PASSWORD", "wrong")
        with pytest.raises(InputError, match="BadUserAccessDenied"):
            run_live(path, site.url, tmp_path, security=security)
        monkeypatch.setenv("ORTHOKEEP_OPCUA_PASSWORD", "secret")
        with following(site, path, tmp_path, security=security) as run:
            run(lambda feed: any("scale" in one.residuals for one in feed))


@needs_mosquitto
def test_the_report_comes_while_it_runs_and_takes_new_hand_sorts(tmp_path):
    path, sorts = plant(tmp_path, OverMqtt.tag), tmp_path / "sorts.csv"
    with closing(OverMqtt(tmp_path)) as site, following(site, path, tmp_path, quality=sorts) as run:
        *_, last = run(lambda feed: len(feed) > 6 and (tmp_path / "report.html").exists())
        assert 'http-equiv="refresh"' in (tmp_path / "report.html").read_text()
        sorts.write_text(
            f"node,start,end,material,mass\nfeed,{last.time - 1},{last.time},glass,1.2"
        )
        run(lambda feed: any(event.kind == "sample" for one in feed for event in one.events))
