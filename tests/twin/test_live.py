"""`twin live`, against a real broker and a real OPC UA server on loopback."""

import asyncio
import csv
import random
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from threading import Event

import pytest
from asyncua import ua
from asyncua.crypto.cert_gen import setup_self_signed_certificate
from asyncua.crypto.validator import CertificateValidator, CertificateValidatorOptions
from asyncua.server.user_managers import User, UserRole
from asyncua.sync import Server
from brokers import Broker, free_port, needs_mosquitto, until
from cryptography.x509.oid import ExtendedKeyUsageOID
from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion
from plants import written
from small_line import PLANT

from orthokeep import InputError
from orthokeep.study import run_live
from orthokeep.twin.run import live

TONNES = {"feed": 7.2, "fines": 2.02, "belt": 5.18, "product": 2.25, "reject": 2.93}


def plant(folder, tag):
    signals = [*(f"{name}.scale" for name in TONNES), "sorter.air"]
    tags = "".join(f'{name} = "{tag}{name}"\n' for name in signals)
    settings = "step = 30", f'step = 1\nunit = "t/h"\n[tags]\n{tags}'
    quick = (
        ("every = 10", "every = 1"),
        ("delay = 30", "delay = 2"),
        ("max = 5", "max = 5, rate = 0.1"),
    )
    return written(folder, PLANT, settings, *quick, ("1.2, stone = 0.8", "4.32, stone = 2.88"))


class OverOpcua:
    tag = "ns=1;s="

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
        self.nodes["sorter.air"].set_writable()
        server.start()
        self.server = server

    def give(self, name, value):
        status = ua.StatusCode(ua.StatusCodes.BadSensorFailure if value is None else 0)
        self.nodes[name].write_value(
            ua.DataValue(ua.Variant(value or 999.0, ua.VariantType.Float), status)
        )
        self.air = self.nodes["sorter.air"].read_value()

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
        self.broker, self.air = Broker(folder), 2.0
        self.url = self.broker.url
        self._connect()

    def start(self):
        self.broker.start()
        self._connect()

    def _connect(self):
        self.client = Client(CallbackAPIVersion.VERSION2)
        self.client.on_message = lambda *call: setattr(self, "air", float(call[2].payload))
        self.client.connect("127.0.0.1", self.broker.port)
        self.client.subscribe("plc/sorter.air/set")
        self.client.loop_start()

    def give(self, name, value):
        self.client.publish(self.tag + name, "Bad" if value is None else value)
        self.client.publish("plc/sorter.air", self.air)

    def close(self):
        self.client.disconnect()
        self.client.loop_stop()
        self.broker.close()


@contextmanager
def following(site, path, out, **options):
    """Gives `run(condition)`, which feeds the plant until that holds of the feed's statuses."""
    statuses, stop = [], Event()

    def run(condition, bad=()):
        def turn():
            assert not job.done(), job.result()
            for name, flow in TONNES.items():
                site.give(f"{name}.scale", None if name in bad else random.gauss(flow, 0.02))
            stop.wait(0.3)
            return condition([one for one in statuses if one.node == "feed"])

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
    monkeypatch.setattr(live, "_SETTLING", 2)
    monkeypatch.setattr(live, "write_report", lambda *_, **__: None)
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


@pytest.mark.filterwarnings("ignore")
def test_a_tag_that_the_server_lacks_and_a_server_that_is_down_are_named(tmp_path):
    with closing(OverOpcua(tmp_path)) as site, pytest.raises(InputError, match="has no variable"):
        run_live(plant(tmp_path, "ns=1;s=x"), site.url, tmp_path)
    with pytest.raises(InputError, match=r"opc.tcp://127.0.0.1:\d+: ") as refusal:
        run_live(plant(tmp_path, "ns=1;s="), site.url.replace("//", "//me:secret@"), tmp_path)
    assert "secret" not in str(refusal.value)


@pytest.mark.filterwarnings("ignore")
def test_it_logs_in_over_an_encrypted_link(tmp_path, monkeypatch):
    monkeypatch.setattr(live, "write_report", lambda *_, **__: None)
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
