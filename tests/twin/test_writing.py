"""The writer of set-points as a state machine, against a plant that does its worst."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from orthokeep import InputError
from orthokeep.plant.description import SetPoint
from orthokeep.twin import hand_back
from orthokeep.twin.control import writing
from orthokeep.twin.control.writing import Writer

STEP, PATIENCE, LOW, HIGH = 2, 10, 30, 80


class Bench:
    """Writes and read-backs each arrive in order, but after any delay."""

    def __init__(self, folder, rate=1.5, whole=False, permit=None, value=50.0):
        self.folder, self.whole, self.value, self.now = Path(folder), whole, value, 0.0
        self.point = SetPoint(value=50, min=LOW, max=HIGH, rate=rate, permit=permit)
        self.events, self.to_plant, self.to_twin = [], [], []
        self.restart()

    def restart(self):
        where = self.folder / "magnet"
        self.writer = Writer("magnet.amps", self.point, STEP, PATIENCE, where, self.events.append)
        self.writer.whole, self.last_read = self.whole, (-math.inf, None)

    def read(self, value):
        self.writer.read(self.now, value)
        self.last_read = self.now, value

    def ask(self, advice, obstacle=None):
        return self.writer.move(self.now, self.now - 0.25, advice, obstacle)

    def run(self, seconds, advice, permit=None):
        """With no delays. Returns what was written."""
        written = []
        for _ in range(seconds):
            self.now += 1
            self.writer.permit(self.now, permit)
            self.read(self.value)
            if (value := self.ask(advice)) is not None:
                written.append(value)
                self.value = value
        return written

    def said(self, kind):
        return [one.text for one in self.events if one.kind == kind]


class AnyOrder(RuleBasedStateMachine):
    @initialize(rate=st.sampled_from([0.07, 1.5, 4]), whole=st.booleans())
    def start(self, rate, whole):
        self.scratch = TemporaryDirectory()
        self.bench = Bench(self.scratch.name, rate, whole)
        self.most = max(rate * STEP, whole)
        self.written, self.moves, self.overridden = [], [], False

    def teardown(self):
        self.scratch.cleanup()

    @rule(seconds=st.sampled_from([0.1, 1, 2, 9, 60]))
    def stall(self, seconds):
        self.bench.now += seconds

    @rule(good=st.booleans())
    def plant_reports(self, good):
        self.bench.to_twin.append((self.bench.value, good, False))

    @rule(value=st.sampled_from([0, 29, 33.3, 71.7, 99]))
    def operator_moves_it(self, value):
        """Far from where the twin has had it, so that nothing else explains it."""
        bench, state = self.bench, self.bench.writer.state
        ours = [bench.value, *bench.to_plant, *(one[0] for one in bench.to_twin), state.at]
        if state.at is not None and all(abs(value - one) > 2 * self.most + 1 for one in ours):
            bench.value = round(value) if bench.whole else value
            bench.to_twin.append((bench.value, True, True))

    @precondition(lambda self: self.bench.to_twin)
    @rule()
    def read_back_arrives(self):
        value, good, by_hand = self.bench.to_twin.pop(0)
        self.bench.read(value if good else None)
        self.overridden |= by_hand

    @precondition(lambda self: self.bench.to_plant)
    @rule(lost=st.booleans())
    def write_arrives(self, lost):
        value = self.bench.to_plant.pop(0)
        self.bench.value = self.bench.value if lost else value

    @rule()
    def restart(self):
        self.bench.restart()

    @precondition(lambda self: self.bench.writer.state.overridden)
    @rule()
    def handed_back(self):
        hand_back(self.bench.folder, "magnet.amps")
        self.overridden = False

    @rule(advice=st.floats(LOW, HIGH), obstacle=st.sampled_from([None, None, "frozen scales"]))
    def twin_may_write(self, advice, obstacle):
        bench = self.bench
        if (value := bench.ask(advice, obstacle)) is None:
            return
        when, read = bench.last_read
        assert not self.overridden
        assert not obstacle
        assert read is not None
        assert LOW <= read <= HIGH
        assert bench.now - when <= 0.25
        assert LOW <= value <= HIGH
        assert abs(value - read) <= self.most * 1.001
        if self.written:
            assert abs(value - read) <= bench.point.rate * (bench.now - self.written[-1]) + 1e-3
        assert value == round(value) or not bench.whole
        self.written.append(bench.now)
        bench.to_plant.append(value)

    @rule(seconds=st.integers(2, 12), value=st.sampled_from([33, 72]), advice=st.floats(LOW, HIGH))
    def link_stalls_while_the_operator_moves_it(self, seconds, value, advice):
        self.all_goes_well(12, advice)
        while self.bench.to_plant:
            self.write_arrives(lost=False)
        self.plant_reports(good=True)
        self.operator_moves_it(value)
        self.stall(seconds)
        while self.bench.to_twin:
            self.read_back_arrives()
            self.twin_may_write(advice, None)
            self.stall(0.001)
        assert not self.bench.to_plant

    @rule(seconds=st.integers(1, 20), advice=st.sampled_from([LOW, HIGH]))
    def all_goes_well(self, seconds, advice):
        """Without this, few runs would get as far as a write."""
        for _ in range(seconds):
            while self.bench.to_plant:
                self.write_arrives(lost=False)
            self.stall(1)
            self.plant_reports(good=True)
            while self.bench.to_twin:
                self.read_back_arrives()
            self.twin_may_write(advice, None)


@pytest.fixture(autouse=True)
def _no_flushing(monkeypatch):
    def write_text(path, text):
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)

    monkeypatch.setattr(writing, "write_text", write_text)


TestNoOrderGivesAnUnsafeWrite = AnyOrder.TestCase
TestNoOrderGivesAnUnsafeWrite.settings = settings(max_examples=200, stateful_step_count=40)


def test_it_reaches_the_advice_in_round_numbers_and_then_rests(tmp_path):
    bench = Bench(tmp_path)
    assert bench.run(20, 55.4321) == [53, 54.5, 55.4]
    assert len(bench.said("write")) == 3


def test_a_whole_number_with_a_slow_rate_moves_at_that_rate(tmp_path):
    assert Bench(tmp_path, 0.05, whole=True).run(70, 60) == [51, 52, 53]


@pytest.mark.parametrize("value", [0, 40])
def test_an_override_outlasts_a_restart_until_it_is_handed_back(tmp_path, value):
    (bench := Bench(tmp_path)).run(5, 70)
    with pytest.raises(InputError, match="is not overridden"):
        hand_back(tmp_path, "magnet.amps")
    bench.value = value
    assert not bench.run(30, 70)
    bench.restart()
    assert not bench.run(30, 70)
    assert bench.said("override") == [
        f"magnet.amps is left alone: someone moved it from 53 to {value}"
    ]
    with pytest.raises(InputError, match=r"has written magnet\.volts; it has magnet\.amps"):
        hand_back(tmp_path, "magnet.volts")
    hand_back(tmp_path, "magnet.amps")
    assert bench.run(5, 70)[:1] == ([43] if value else [])
    assert value or "outside its range of 30 to 80" in bench.said("held")[-1]


def test_a_move_while_the_twin_was_down_is_an_override_even_after_a_hand_back(tmp_path):
    (bench := Bench(tmp_path)).run(5, 70)
    bench.value = 40
    bench.run(1, 70)
    hand_back(tmp_path, "magnet.amps")
    bench.value = 35
    bench.restart()
    assert not bench.run(30, 70)


def test_a_write_that_does_not_show_is_not_repeated(tmp_path):
    """The operator may have turned it back at once."""
    bench, written = Bench(tmp_path), []
    for _ in range(40):
        written += bench.run(1, 70)
        bench.value = 50
    assert written == [53]
    assert "it reads 50, though 53 was written" in bench.said("override")[0]


def test_a_permit_must_be_true_and_hands_back_as_it_comes_on(tmp_path):
    bench = Bench(tmp_path, permit="auto")
    assert not bench.run(5, 70, None) + bench.run(5, 70, False)
    assert bench.run(5, 70, True)
    bench.value = 40
    assert not bench.run(5, 70, True) + bench.run(2, 70, None) + bench.run(5, 70, True)
    bench.run(1, 70, False)
    bench.restart()
    assert bench.run(5, 70, True)[0] == 43
