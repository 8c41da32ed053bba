"""Against a real Mosquitto on loopback."""

import json
import shlex
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, suppress
from threading import Event

import pytest
from brokers import Broker, needs_mosquitto, until
from paho.mqtt import publish
from plants import LINE, events, ran, written

from orthokeep import InputError
from orthokeep.io.broker import PASSWORD_VARIABLE
from orthokeep.plant.layout import read_layout
from orthokeep.twin import Reading, Sample, hand_back, serve
from orthokeep.twin.messages import Message
from orthokeep.twin.run.sources import Simulated
from orthokeep.twin.transport import mqtt as wire
from orthokeep.twin.transport.remote import RemoteTwin

pytestmark = needs_mosquitto


class Site:
    """A broker, a plant, and its nodes, each with a connection of its own."""

    def __init__(self, folder, stack, timeout, settings):
        self.folder, self.stack = folder, stack
        self.path = written(folder, LINE, ("timeout = 5", f"timeout = {timeout}"))
        self.broker = stack.enter_context(
            closing(Broker(folder, f"allow_anonymous true\n{settings}"))
        )
        layout = read_layout(self.path)
        self.source, self.period = Simulated(layout, 0), 0
        self.twin = stack.enter_context(closing(RemoteTwin(layout, self.broker.url)))

    def threads(self, *names, **options):
        stop, pool = Event(), self.stack.enter_context(ThreadPoolExecutor(len(names)))
        for name in names:
            options |= {"state": self.folder, "stop": stop}
            job = pool.submit(serve, self.path, name, self.broker.url, **options)
            self.stack.callback(job.result)
        self.stack.callback(stop.set)

    def process(self, name):
        command = "twin", "node", self.path, name, "--broker", self.broker.url
        node = subprocess.Popen([sys.executable, "-m", "orthokeep", *command], cwd=self.folder)
        self.stack.enter_context(node)
        self.stack.callback(node.kill)
        return node

    def run(self, periods):
        found = []
        for _ in range(periods):
            self.period += 1
            found.append(self.twin.step(self.period, self.source.until(5 * self.period)))
            for name, values in self.twin.set_points.items():
                self.source.adjust(name, values)
        return found


@contextmanager
def site(folder, timeout=20, settings=""):
    with ExitStack() as stack:
        yield Site(folder, stack, timeout, settings)


def test_a_node_that_applies_keeps_its_rate_and_yields_to_the_operator(tmp_path):
    with site(tmp_path) as plant:
        plant.threads("feed", "magnet", "metal", "rest", advisory=False)
        plant.twin.wait_for_nodes()
        fields = [one["magnet"].as_run["field"] for one in plant.run(14)]
        assert fields == pytest.approx([0.15] * 10 + [0.172, 0.194, 0.216, 0.238])
        plant.source.plant.adjust("magnet", "field", 0.11)
        periods = plant.run(4)
        assert (len(events(periods, "override")), events(periods, "write")) == (1, [])
        hand_back(tmp_path, "magnet.field")
        assert plant.run(3)[-1]["magnet"].as_run["field"] > 0.13


@pytest.mark.parametrize("settings", ["max_qos 0", "retain_available false"])
def test_a_broker_that_offers_less_serves_too(tmp_path, settings, recwarn):
    with site(tmp_path, settings=settings) as plant:
        plant.twin.close()
        plant.threads("feed", "magnet", "metal", "rest")
        time.sleep(1)  # so that the plant misses their first greetings
        late = RemoteTwin(read_layout(plant.path), plant.broker.url)
        plant.twin = plant.stack.enter_context(closing(late))
        plant.twin.wait_for_nodes()
        assert len(plant.run(2)[-1]) == 4
    assert "lost" not in said(recwarn)


def test_processes_give_the_single_process_result_across_a_kill(tmp_path):
    with site(tmp_path) as plant:
        magnet = plant.process("magnet")
        plant.threads("feed", "metal", "rest")
        plant.twin.wait_for_nodes()
        periods = plant.run(6)
        magnet.kill()
        magnet.wait()
        plant.twin.online.remove("magnet")
        while plant.twin.connection.receive(time.monotonic() + 0.2):
            pass
        plant.process("magnet")
        plant.twin.wait_for_nodes()
        periods += plant.run(6)
    assert periods == ran(plant.path, 60, advisory=True)[0]


@pytest.mark.filterwarnings("ignore:ignored a message")
def test_repeated_late_malformed_and_oversized_messages_change_nothing(tmp_path, monkeypatch):
    send, sent = wire.Connection.send, []

    def thrice(connection, node, body, run, period):
        """And once more in a later period."""
        sent.append((node, body, run, period))
        for _ in range(3):
            send(connection, node, body, run, period)

    def sealed(**body):
        address = {"kind": "gradients", "source": "magnet", "exit": "metal", "round": 0}
        head = {"version": 1, "run": plant.twin.run, "sender": "x", "period": 4}
        body = address | {"materials": ["cup", "can"]} | body
        return json.dumps(head | {"sequence": time.time_ns(), "body": body})

    monkeypatch.setattr(wire.Connection, "send", thrice)
    monkeypatch.setattr(wire, "LARGEST_MESSAGE", 50_000)
    with site(tmp_path) as plant:
        plant.threads("feed", "magnet", "metal", "rest")
        plant.twin.wait_for_nodes()
        periods = plant.run(3)
        for node, body, *when in list(sent):
            if isinstance(body, Message | wire.Tick):
                send(plant.twin.connection, node, body, *when)
        wrong = {"source": "goal", "start": 0, "end": 1, "slope": [[9]], "curvature": [[0]]}
        junk = ["", "{", b"\xff", "[" * 9999, sealed(gradients=[wrong]), sealed() + " " * 50_000]
        junk += [sealed(kind="evidence", vector=[float("nan")]), sealed(kind="evidence")]
        junk += [sealed().replace('"version": 1', '"version": 2')]
        topics = "clock", "magnet/messages", "magnet/readings", "magnet/status"
        messages = [(f"orthokeep/{topic}", one, 1, False) for topic in topics for one in junk]
        publish.multiple(messages, "127.0.0.1", plant.broker.port)
        periods += plant.run(3)
    assert periods == ran(plant.path, 30, advisory=True)[0]


def test_a_node_cut_off_holds_and_goes_on_after_a_broker_restart(tmp_path, monkeypatch):
    send = wire.Connection.send

    def lossy(connection, node, body, run, period):
        if not (period == 3 and connection.node == "metal" and isinstance(body, Message)):
            send(connection, node, body, run, period)

    monkeypatch.setattr(wire.Connection, "send", lossy)
    with site(tmp_path, timeout=2) as plant:
        plant.threads("feed", "magnet", "metal", "rest")
        plant.twin.wait_for_nodes()
        periods = plant.run(3)
        assert "nothing came from metal" in events(periods[2:], "held")[0]
        held = periods[1]["magnet"].set_points
        assert periods[2]["magnet"].set_points == held
        plant.broker.close()
        assert plant.run(1) == [{}]
        plant.broker.start()
        plant.twin.online.clear()
        plant.twin.wait_for_nodes()
        assert held["field"] < plant.run(3)[-1]["magnet"].set_points["field"] <= 1


def test_a_samples_gradient_waits_for_a_node_that_is_silent(tmp_path, monkeypatch):
    send, arrived = wire.Connection.send, []

    def lossy(connection, node, body, run, period):
        if period == 6 and isinstance(body, Message) and "feed" in (node, connection.node):
            return
        if node == "feed" and isinstance(body, Message):
            arrived.extend(period for one in body.gradients if one.source != "goal")
        send(connection, node, body, run, period)

    monkeypatch.setattr(wire.Connection, "send", lossy)
    with site(tmp_path, timeout=2) as plant:
        plant.threads("feed", "magnet", "metal", "rest")
        plant.twin.wait_for_nodes()
        plant.run(5)
        sample = Sample(node="magnet", start=0, end=10, masses={"can": 0.6})
        plant.twin.connection.send("magnet", sample, plant.twin.run, 6)
        plant.run(3)
    assert arrived == [7]


def test_password_and_tls(tmp_path, monkeypatch):
    key, certificate, users = (tmp_path / name for name in ("key.pem", "ca.pem", "users"))
    request = shlex.split("openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=test -addext")
    request += ["subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(request, check=True, capture_output=True)
    subprocess.run(["mosquitto_passwd", "-b", "-c", users, "line", "se:cret"], check=True)
    settings = f"password_file {users}\ncertfile {certificate}\nkeyfile {key}"
    layout = read_layout()
    with closing(Broker(tmp_path, settings)) as broker:
        url = f"mqtts://line@127.0.0.1:{broker.port}"
        monkeypatch.setenv(PASSWORD_VARIABLE, "se:cret")
        RemoteTwin(layout, url, certificate).close()
        with pytest.raises(InputError, match="certificate verify failed"):
            RemoteTwin(layout, url)
        with pytest.raises(InputError, match="Not authorized") as refusal:
            RemoteTwin(layout, url.replace("line", "line:wrong"), certificate)
        assert "wrong" not in str(refusal.value)


def connected(stack, url, listens=(), node=None):
    return stack.enter_context(closing(wire.Connection(url, None, "line", listens, node)))


def heard(connection, seconds=10):
    return (envelope := connection.receive(time.monotonic() + seconds)) and envelope.body


def said(caught):
    return " ".join(str(one.message) for one in caught)


@pytest.mark.parametrize("announced", [True, False])
def test_a_message_over_the_brokers_limit_is_dropped_and_said(tmp_path, recwarn, announced):
    with ExitStack() as stack:
        broker = stack.enter_context(
            closing(Broker(tmp_path, "allow_anonymous true\nmax_packet_size 200000"))
        )
        listener, sender = (connected(stack, broker.url, own) for own in ([(Reading, "belt")], []))
        if not announced:
            sender._broker._largest = 1e9
        sender.send("belt", Reading(node="belt", time=0, frame=bytes(300_000)), "run", 1)
        sender.send("belt", small := Reading(node="belt", time=1, scale=1), "run", 1)
        assert heard(listener) == small
    assert "line/belt/readings" in said(recwarn)


def test_an_old_links_will_does_not_mark_a_live_node_offline(tmp_path):
    """The first link is left open, as it is when the network drops and the broker is not told."""
    with ExitStack() as stack:
        broker = stack.enter_context(closing(Broker(tmp_path)))
        listener = connected(stack, broker.url, [(wire.Online, "belt")])
        old = wire.Connection(broker.url, None, "line", [], "belt")._broker
        old._closed.set()
        old._keeper.join()
        link = stack.enter_context(old._client.socket().dup())
        connected(stack, broker.url, node="belt")
        with suppress(OSError):
            link.shutdown(socket.SHUT_RDWR)
        assert [*iter(lambda: heard(listener, 1), None)][-1].online


def test_a_denied_publish_and_a_denied_login_are_said(tmp_path, recwarn):
    users, rules = tmp_path / "users", tmp_path / "rules"
    subprocess.run(["mosquitto_passwd", "-b", "-c", users, "line", "first"], check=True)
    rules.write_text("user line\ntopic read line/#\n")
    with ExitStack() as stack:
        broker = stack.enter_context(
            closing(Broker(tmp_path, f"password_file {users}\nacl_file {rules}"))
        )
        connected(stack, broker.url.replace("//", "//line:first@"), node="belt")
        until(lambda: "refuses messages on line/belt/online: Not authorized" in said(recwarn))
        subprocess.run(["mosquitto_passwd", "-b", users, "line", "second"], check=True)
        broker.close()
        broker.start()
        until(lambda: "Not authorized; trying again" in said(recwarn))
