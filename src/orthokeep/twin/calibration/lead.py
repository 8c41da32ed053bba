"""The calibration of a running plant, over a moving window of about an hour.

What leaves the window is kept as a likelihood of the lasting unknowns. So a hand sort goes on
counting for the settings at which it was taken, and a fault that is named late spoils nothing.
"""

import math
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from orthokeep.twin.calibration import faults
from orthokeep.twin.calibration.balance import WANDER, Balance
from orthokeep.twin.calibration.readings import block_of, readings_of
from orthokeep.twin.calibration.solving import (
    Point,
    Solution,
    likelier,
    likelier_wander,
    solved,
    with_prior,
)
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.calibration.zeros import zeroed, zeros_in
from orthokeep.twin.estimate.aligning import widened
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.estimate.offsets import USUAL_ERROR
from orthokeep.twin.gaussians import Gaussian, Likelihood, identity, zeros
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import (
    Array,
    Block,
    Calibration,
    Event,
    Record,
    Report,
    Sample,
    ScaleCheck,
)

_WINDOW, _LEAVING = 60, 15  # blocks
_MEMORY_SECONDS = 7 * 24 * 3600
_STEPS, _SETTLED = 4, 0.35  # of Gauss-Newton at most, and a step that needs no other
_NAMED, _DISAGREEING, _AGREEING, _CANDIDATE = 0.96, 0.9, 0.5, 0.02  # probabilities
_SOUND_AGAIN = 0.025  # of the gain


class LeadState(Record):
    blocks: dict[int, dict[str, Block]] = {}  # by number and by node
    samples: list[Sample] = []
    done: int | None = None  # the last block that was solved
    estimate: Array | None = None  # (slots, materials)
    feeds: dict[int, Array] = {}  # by block
    information: Array | None = None  # of the blocks that have left
    precision: Array | None = None
    error: float = USUAL_ERROR  # of the models that state none
    wander: dict[str, float] = WANDER
    onsets: dict[str, int] = {}  # of the scales that were named
    faulty: list[str] = []  # those of them that are off now
    suspects: list[str] = []
    zeros: dict[str, float] = {}  # what each scale read at the last stop
    unseen: bool = False  # the scales weigh more than the cameras count


class Lead:
    def __init__(self, state: LeadState, unknowns: Unknowns, report: Report) -> None:
        self._state, self._unknowns, self._report = state, unknowns, report
        self._topology = unknowns.topology
        self._reporting = {*unknowns.scales, *unknowns.machines}
        if state.estimate is not None and len(state.estimate) != unknowns.count:
            state.estimate = state.information = state.precision = None  # The plant has changed.
        state.onsets = {name: at for name, at in state.onsets.items() if name in unknowns.scales}
        blocks = [one for own in state.blocks.values() for one in own.values()]
        state.blocks = {}
        self.take(blocks, [])

    def take(self, blocks: Iterable[Block], samples: Iterable[Sample]) -> None:
        state, unknowns = self._state, self._unknowns
        for block in filter(self._fits, blocks):
            earlier = (own[block.node] for own in state.blocks.values() if block.node in own)
            if any(one.model != block.model for one in earlier):
                self._forget(block.node)
            state.blocks.setdefault(block.number, {})[block.node] = block
        known = {one.name: one for one in (*state.samples, *samples) if one.node in unknowns.nodes}
        state.samples = [*known.values()]

    def calibrations(self, at: Horizon) -> dict[str, Calibration]:
        """For each node, once another block is complete or overdue."""
        state, topology = self._state, self._topology
        patience = (
            max(topology.arrivals.values()) + len(self._unknowns.nodes) * at.window.seconds / 2
        )
        due = [
            number
            for number, own in state.blocks.items()
            if own.keys() >= self._reporting or (number + 1) * topology.block + patience < at.now
        ]
        if not due or (state.done is not None and max(due) <= state.done):
            return {}
        state.done = max(due)
        state.zeros |= zeros_in({n: own for n, own in state.blocks.items() if n <= state.done})
        if (oldest := min(state.blocks)) <= state.done - _WINDOW - _LEAVING:
            self._let_leave(oldest, max(oldest + _LEAVING, state.done - 2 * _WINDOW), at.materials)
        if not (found := self._solved(min(state.blocks), state.done + 1, at.materials)):
            return {}
        balance, solution = found
        if self._judge(balance, solution):
            balance, solution = (
                self._solved(min(state.blocks), state.done + 1, at.materials) or found
            )
        if not all(part.isfinite().all() for part in (*solution.point[:2], *solution.posterior)):
            return {}
        state.estimate = solution.point.estimate.view(self._unknowns.count, -1)
        state.feeds = dict(zip(balance.rows.numbers, solution.point.feeds, strict=True))
        self._adapt(solution, at.materials)
        return self._results(balance, solution, at.names)

    def _fits(self, block: Block) -> bool:
        if not (machine := self._unknowns.machines.get(block.node)):
            return block.node in self._unknowns.nodes
        wanted = (
            (len(machine.routes()), len(block.materials)),
            (self._unknowns.bases[block.node].size,),
        )
        return tuple(getattr(one, "shape", None) for one in (block.shares, block.basis)) == wanted

    def _forget(self, machine: str) -> None:
        """Its model has learned, so its offsets start afresh."""
        state, own = self._state, self._unknowns.slots[machine]
        state.blocks = {}
        if state.estimate is not None:
            kept = zeros(*state.estimate.shape) + 1
            kept[own] = 0
            state.estimate, kept = state.estimate * kept, kept.flatten()
            if state.information is not None and state.precision is not None:
                earlier = Likelihood(state.information, state.precision)
                free = Gaussian(0 * kept, (1 - kept).diag())
                state.information, state.precision = earlier.against(free).through(kept.diag())

    def _prior(self, materials: Sequence[Properties]) -> Gaussian:
        machines = self._unknowns.machines.items()
        return self._unknowns.prior(
            materials, {n: m.model_error or self._state.error for n, m in machines}
        )

    def _earlier(self, count: int) -> Likelihood:
        """With no information on the materials that were added since."""
        state, slots = self._state, self._unknowns.count
        if state.information is None or state.precision is None:
            return Likelihood.flat(slots * count)
        own = torch.kron(identity(slots), identity(count)[: len(state.information) // slots])
        return Likelihood(state.information, state.precision).through(own)

    def _wander(self) -> dict[str, float]:
        given = [
            one.wander.materials for one in self._unknowns.feeds.values() if one.wander.materials
        ]
        return dict.fromkeys(WANDER, max(given)) if given else self._state.wander

    def _solved(
        self, start: int, end: int, materials: Sequence[Properties]
    ) -> tuple[Balance, Solution] | None:
        state, unknowns, count = self._state, self._unknowns, len(materials)
        blocks = {number: own for number, own in state.blocks.items() if start <= number < end}
        rows = readings_of(unknowns, materials, zeroed(blocks, state.zeros), state.samples)
        if not rows or unknowns.machines.keys() - {name for own in blocks.values() for name in own}:
            return None
        balance, prior = Balance(unknowns, materials, blocks, rows), self._prior(materials)
        estimate = prior.mean.view(-1, count).clone()
        if state.estimate is not None:
            estimate[:, : state.estimate.shape[1]] = state.estimate
        feeds, last = balance.first_feeds(estimate := estimate.flatten()), zeros(1, count)
        for place, number in enumerate(rows.numbers):  # A new block starts like the one before.
            if number in state.feeds and len(state.feeds[number]) == len(unknowns.feeds):
                last = widened(state.feeds[number], count) - feeds[place]
            feeds[place] += last
        point, known = Point(estimate, feeds), with_prior(self._earlier(count), prior)
        for step in range(_STEPS):
            solution, before = solved(balance, point, known, self._wander(), state.onsets), point
            point = solution.point
            moved = max(
                (point.estimate - before.estimate).abs().max(),
                (point.feeds - before.feeds).abs().max(),
            )
            if moved < _SETTLED and (step or not torch.as_tensor(point.loosened).any()):
                break
        return balance, solution

    def _let_leave(self, start: int, end: int, materials: Sequence[Properties]) -> None:
        state = self._state
        if found := self._solved(start, end, materials):
            kept = math.exp(-_LEAVING * self._topology.block / _MEMORY_SECONDS)
            earlier = self._earlier(len(materials)).weighted(kept).times(found[1].evidence)
            if all(part.isfinite().all() for part in earlier):
                state.information, state.precision = earlier
        state.blocks = {number: own for number, own in state.blocks.items() if number >= end}
        state.samples = [one for one in state.samples if block_of(self._unknowns, one) >= end]

    def _judge(self, balance: Balance, solution: Solution) -> bool:
        """Name a scale, or the suspects. Returns whether one was named."""
        state, scales, verdict = self._state, self._unknowns.scales, solution.verdict
        chances = dict(zip(scales, verdict.chances.tolist(), strict=True))
        for name, gain in solution.gains.items():
            if gain.mean.abs().max() < faults.OFF:
                del state.onsets[name]
        named = [name for name, chance in chances.items() if chance > _NAMED]
        for name in named:
            onset = int(verdict.onsets[scales.index(name)])
            state.onsets[name] = min(state.onsets.get(name, onset), onset)
        before, state.suspects = state.suspects, []
        if not named and sum(chances.values()) > (_AGREEING if before else _DISAGREEING):
            likely = (name for name in scales if chances[name] > _CANDIDATE or name in before)
            state.suspects = sorted(likely, key=lambda name: -chances[name])
        if state.suspects and not before:
            which = " or ".join(f"{name}.scale" for name in state.suspects)
            self._report(
                Event(kind="flagged", text=f"the scales disagree; the cause may be {which}")
            )
        elif before and not (state.suspects or named):
            self._report(Event(kind="cleared", text="the scales agree again"))
        missed, state.unseen = (
            state.unseen,
            verdict.unseen > (_CANDIDATE if state.unseen else _NAMED),
        )
        if state.unseen and not missed:
            text = "camera and scales disagree: a material that it does not know may be passing"
            self._report(Event(kind="flagged", text=text))
        return bool(named)

    def _adapt(self, solution: Solution, materials: Sequence[Properties]) -> None:
        """Estimate the wander, and how far off the models are."""
        state, unknowns = self._state, self._unknowns
        state.wander = likelier_wander(solution, self._wander(), WANDER)
        counted = zeros(unknowns.count, len(materials))
        for name, machine in unknowns.machines.items():
            if not machine.model_error:
                counted[unknowns.slots[name], [one.declared for one in materials]] = 1
        (mean, covariance), counted = solution.posterior, counted.flatten()
        determined = counted @ (1 - covariance.diag() / state.error**2)
        state.error = likelier(float(counted @ mean.square()), float(determined), USUAL_ERROR)

    def _results(
        self, balance: Balance, solution: Solution, names: list[str]
    ) -> dict[str, Calibration]:
        state, unknowns, verdict = self._state, self._unknowns, solution.verdict
        found = {
            name: Calibration(materials=names, suspects=state.suspects, zero=state.zeros.get(name))
            for name in unknowns.nodes
        }
        posterior = Gaussian(solution.point.estimate, solution.posterior.covariance)
        for name in unknowns.machines:
            found[name].mean, found[name].covariance = unknowns.part(posterior, name)
        for index, name in enumerate(unknowns.feeds):
            found[name].mean, found[name].covariance = self._composition(balance, solution, index)
        for name, gain, variance in zip(
            unknowns.scales, verdict.gains, verdict.variances, strict=True
        ):
            if own := solution.gains.get(name):
                gain, variance = gain + own.mean[-1], variance + own.covariance[-1, -1]
            found[name].gain = 1 + float(gain), float(variance.clamp(min=0).sqrt())
            least = _SOUND_AGAIN if name in state.faulty else faults.OFF
            found[name].faulty = name in state.onsets and abs(float(gain)) > least
        for name, chance, resolution in zip(
            unknowns.scales, verdict.chances, verdict.resolutions, strict=True
        ):
            found[name].check = ScaleCheck(chance=float(chance), resolution=float(resolution))
        state.faulty = [name for name, one in found.items() if one.faulty]
        return found

    def _composition(self, balance: Balance, solution: Solution, feed: int) -> Gaussian:
        """The shares of a feed's materials in the last block, without their fast wander."""
        linear, wander, count = solution.linear, self._wander(), len(balance.materials)
        slow = wander["slow"] ** 2 * balance.kernels()["slow"][-1]
        cross = slow[balance.rows.block, None] * linear.feed_slopes[:, feed]  # with the readings
        usual = torch.arange(count) + feed * count
        logs = solution.point.estimate[usual] + solution.pull @ cross
        mixed = solution.posterior.covariance[usual] @ linear.slopes.T @ solution.inverse @ cross
        covariance = solution.posterior.covariance[usual][:, usual] - mixed - mixed.T
        covariance += slow[-1] * identity(count) - cross.T @ solution.precision @ cross
        shares: Tensor = logs.softmax(0)
        slopes = shares.diag() - shares.outer(shares)
        return Gaussian(shares, slopes @ covariance @ slopes)
