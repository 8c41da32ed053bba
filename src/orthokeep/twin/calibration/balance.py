"""The steady mass balance of some blocks, linearised in all that is not known.

Besides the lasting unknowns, each block has `feeds`: the logarithm of each feed's flows, less the
usual ones. They are Gaussian, so they become part of the covariance of the readings.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.twin.calibration.readings import Blocks, Readings
from orthokeep.twin.calibration.unknowns import Unknowns
from orthokeep.twin.estimate.aligning import matching
from orthokeep.twin.gaussians import identity, tensor, zeros
from orthokeep.twin.materials import Properties, lumpiness

WANDER = {"slow": 0.1, "fast": 0.08}  # first guesses, for the logarithm of a material's flow
_SLOW_SECONDS, _LASTING = 900, 0.25  # the second is a share of the slow variance
_TOTAL = 0.5  # the deviation of the logarithm of a block's total flow, which is all but free
_SOUND_GAIN = 0.01  # by which a sound scale may be off
_UNMODELLED = 0.04  # the deviation of a machine's log-odds from block to block
_MISTIMED_SECONDS = 3.0  # by which any delay may be off
_OTHER_SPAN = 0.2  # the deviation of a flow between two minutes, for a hand sort


class Linear(NamedTuple):
    """values = slopes · unknowns + feed_slopes · (feeds − their mean) + noise"""

    values: Tensor
    expected: Tensor  # the readings, at the estimate
    slopes: Tensor
    feed_slopes: Tensor  # (rows, feeds, materials), in the row's own block
    noise: Tensor
    wanders: dict[str, Tensor]  # what each adds to the covariance, at a deviation of 1
    shifts: Tensor  # (rows, ways): slopes in the log-odds of all materials at an exit together
    unseen: Tensor  # (rows, outlets): slopes in a flow that cameras miss, as a share of the feed


class Balance:
    def __init__(
        self, unknowns: Unknowns, materials: Sequence[Properties], blocks: Blocks, rows: Readings
    ) -> None:
        """Every machine must have shares in some block. Where it has none, the nearest serve."""
        self.unknowns, self.materials, self.rows = unknowns, materials, rows
        self.times = tensor(rows.numbers) * unknowns.topology.block
        self._same_block = rows.block[:, None] == rows.block
        self._logs, self._values = dict[str, Tensor](), dict[str, Tensor]()
        names = [one.name for one in materials]
        for name in unknowns.machines:
            own = {n: one[name] for n, one in blocks.items() if name in one}
            nearest = [own.get(n) or own[min(own, key=lambda k: abs(k - n))] for n in rows.numbers]
            self._values[name] = torch.stack([_given(one.basis) for one in nearest])
            logs = (_given(one.shares).clamp(min=1e-12).log() for one in nearest)
            orders = (matching(names, one.materials).T for one in nearest)
            self._logs[name] = torch.stack([a @ b for a, b in zip(logs, orders, strict=True)])

    def first_feeds(self, estimate: Tensor) -> Tensor:
        """(blocks, feeds, materials): the usual composition, at each block's own total."""
        feeds, rows = (
            zeros(len(self.times), len(self.unknowns.feeds), len(self.materials)),
            self.rows,
        )
        expected, weighed = self._expected(self.flows(estimate, feeds)[0]), rows.scale >= 0
        read, usual = (
            zeros(len(feeds)).index_add(0, rows.block[weighed], one[weighed]) + 1e-9
            for one in (rows.value, expected)
        )
        return feeds + (read.clamp(min=1e-9) / usual).log()[:, None, None]

    def flows(self, estimate: Tensor, feeds: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
        """Into each node, as (blocks, materials, nodes), with its slopes in what each node is fed.

        The third is each machine's shares.
        """
        unknowns, count = self.unknowns, len(self.materials)
        estimate, size = estimate.view(-1, count), len(unknowns.nodes)
        passing, fed, shares = (
            zeros(len(feeds), count, size, size),
            zeros(len(feeds), count, size),
            {},
        )
        for name, node in unknowns.nodes.items():
            if name in unknowns.machines:
                own = unknowns.bases[name].offsets(
                    estimate[unknowns.slots[name]], self._values[name]
                )
                shares[name] = (self._logs[name] + own).softmax(1)
            for exit, target in enumerate(node.targets()):
                share = shares[name][:, exit] if name in shares else 1
                passing[:, :, unknowns.places[target], unknowns.places[name]] += share
        for index, name in enumerate(unknowns.feeds):
            fed[:, :, unknowns.places[name]] = (
                estimate[unknowns.slots[name]] + feeds[:, index]
            ).exp()
        transfer = torch.linalg.inv((1 + 1e-9) * identity(size) - passing)
        return (transfer @ fed[..., None])[..., 0], transfer, shares

    def linearised(self, estimate: Tensor, feeds: Tensor, feed_mean: Tensor) -> Linear:
        unknowns, rows, seconds = self.unknowns, self.rows, self.unknowns.topology.block
        flows, transfer, shares = self.flows(estimate, feeds)
        expected, own = self._expected(flows), flows[rows.block]  # (rows, materials, nodes)
        reach = transfer[rows.block, :, rows.node] * rows.mask[..., None]  # the same
        lumps = lumpiness(own.transpose(1, 2), self.materials, seconds).transpose(1, 2).sqrt()

        at_feeds = [unknowns.places[name] for name in unknowns.feeds]
        feed_slopes = (reach * own)[:, :, at_feeds].transpose(1, 2)
        slopes, shifts = [feed_slopes], [zeros(len(own), 0)]
        chances = [(reach * lumps)[:, :, at_feeds], _TOTAL * feed_slopes.sum(2)]
        for name, node in unknowns.machines.items():
            share, place = shares[name][rows.block], unknowns.places[name]
            exits = reach[:, :, [unknowns.places[one] for one in node.targets()]].transpose(1, 2)
            exits = exits - (share * exits).sum(1, keepdim=True)  # (rows, exits, materials)
            by_odds, values = exits * share * own[:, None, :, place], self._values[name][rows.block]
            ways = torch.einsum("rk,ew,rem->rkwm", values, unknowns.bases[name].contrasts, by_odds)
            slopes.append(ways.flatten(1, 2) @ unknowns.bases[name].tie(len(self.materials)))
            shifts.append(by_odds.sum(2))
            chances += [exits * share.sqrt() * lumps[:, None, :, place], _UNMODELLED * by_odds]
        chances.append(self._mistimed(reach * own, reach * lumps))
        factors = torch.cat([one.flatten(1) for one in chances], 1)

        slope = torch.cat(slopes, 1).flatten(1)
        moved = (feed_slopes * (feeds - feed_mean)[rows.block]).sum((1, 2))
        noise = (factors @ factors.T) * self._same_block + self._own_noise(expected, own)
        between = feed_slopes.flatten(1) @ feed_slopes.flatten(1).T
        wanders = {
            key: between * one[rows.block][:, rows.block] for key, one in self.kernels().items()
        }
        values = rows.value - expected + slope @ estimate + moved
        changes = torch.cat(shifts, 1), self._unseen(own, transfer)
        return Linear(values, expected, slope, feed_slopes, noise, wanders, *changes)

    def kernels(self) -> dict[str, Tensor]:
        """The covariance between blocks of each kind of wander, at a deviation of 1."""
        slow = (-(self.times[:, None] - self.times).abs() / _SLOW_SECONDS).exp() + _LASTING
        return {"slow": slow, "fast": identity(len(self.times))}

    def feed_change(self, linear: Linear, pull: Tensor, wander: Mapping[str, float]) -> Tensor:
        """The feeds less their mean, given the readings' residuals times their precision."""
        rows, slopes = self.rows, linear.feed_slopes
        each = zeros(len(self.times), *slopes.shape[1:]).index_add(
            0, rows.block, slopes * pull[:, None, None]
        )
        kernel = sum(wander[key] ** 2 * one for key, one in self.kernels().items())
        return torch.einsum("ab,bfm->afm", kernel, each) + _TOTAL**2 * each.sum(2, keepdim=True)

    def _expected(self, flows: Tensor) -> Tensor:
        return (flows[self.rows.block, :, self.rows.node] * self.rows.mask).sum(1)

    def _unseen(self, flows: Tensor, transfer: Tensor) -> Tensor:
        """It takes the ways to an outlet that the known materials take."""
        rows, nodes = self.rows, [*self.unknowns.nodes.values()]
        if not ((rows.scale < 0) & (rows.sort < 0)).any():
            return zeros(len(flows), 0)
        outlets = [place for place, node in enumerate(nodes) if not node.routes()]
        here = flows[torch.arange(len(flows)), :, rows.node]
        onward = transfer[rows.block, :, :, rows.node][:, :, outlets]
        passes = (here[..., None] * onward).sum(1) / (flows[:, :, outlets].sum(1) + 1e-12)
        return passes * (flows[:, :, outlets].sum((1, 2)) * (rows.scale >= 0))[:, None]

    def _mistimed(self, by_flows: Tensor, by_lumps: Tensor) -> Tensor:
        """What a block misses as material comes late or early: round a loop, or out of a drum."""
        unknowns, topology = self.unknowns, self.unknowns.topology
        seconds = [0.0] * len(unknowns.nodes)
        for name, node in unknowns.nodes.items():
            spread = (
                node.lag() if name in unknowns.machines else _MISTIMED_SECONDS * bool(node.lag())
            )
            for edge in topology.exits[name]:
                due = topology.arrivals[name] + node.lag()
                spread = max(spread, abs(due - topology.arrivals[edge.target]))
            seconds[unknowns.places[name]] = spread
        late = (tensor(seconds) / topology.block).clamp(max=1)
        # It is all that leaves the node, so a scale at its inlet sees none of it.
        further = self.rows.node[:, None] != torch.arange(len(late))
        in_total = (
            by_flows.sum(1, keepdim=True) * self.rows.swings[self.rows.block, None, None] * late
        )
        return torch.cat([in_total, by_lumps * late.sqrt()], 1) * further[:, None]

    def _own_noise(self, expected: Tensor, flows: Tensor) -> Tensor:
        rows, block = self.rows, self.unknowns.topology.block
        here = flows[torch.arange(len(flows)), :, rows.node]
        lumps = (lumpiness(here, self.materials, 1) * rows.mask).sum(1) * rows.mismatch
        same_scale = (rows.scale[:, None] == rows.scale) & (rows.scale >= 0)
        same_sort = (rows.sort[:, None] == rows.sort) & (rows.sort >= 0)
        other_span = _OTHER_SPAN**2 * (rows.mismatch * block).clamp(max=2)
        together = _SOUND_GAIN**2 * same_scale + other_span * same_sort
        return (rows.variance + lumps + 1e-12).diag() + together * expected.outer(expected)


def _given(array: Tensor | None) -> Tensor:
    assert array is not None
    return array
