"""A node's set-points: what they have been, and their step down the gradient of the loss."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.plant.description import Node, Separator, SetPoint
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.messages import PATH, Event, Message, Reading, Record, Report
from orthokeep.twin.topology import Window

_CROSSING_SECONDS = 200  # for a set-point's whole range, where it has no rate limit of its own
_NEWTON_SHARE = 0.4  # all nodes move at once, each as if the others stood still
_LEAST_CURVATURE = 0.05  # over the whole range, so that it does not wander where the loss is flat
_NUDGE = 0.01  # of a set-point's range, for the model's curvature in it
_SHORTER, _LONGER, _SHORTEST = 0.5, 1.3, 0.01  # for a stride, after it turns back or goes on
_SIMPSON = tensor([1, 4, 2, 4, 1]) / 12

Exits = Callable[[Mapping[str, Tensor]], Tensor]  # the steady flows, for each row of set-points


class ControlState(Record):
    set_points: dict[str, float] = {}  # as the node wants them
    applied: dict[int, dict[str, float]] = {}  # as they were, by step
    strides: dict[str, float] = {}  # the last move's sign, times the share of its limit allowed
    held: str | None = None
    limited: str | None = None
    suspects: list[str] = []
    returned: dict[int, Message] = {}  # by exit: gradients that came back round a loop


class Sensitivity(NamedTuple):
    """How the whole plant's loss depends on one node."""

    slopes: dict[str, Tensor]  # in each set-point, along the path
    exit_slopes: Tensor  # in the flows at the exits, under the advised set-points
    exit_curvatures: Tensor
    scale: float  # of the loss, beside that of purity and recovery


class Controller:
    """`kept` is the number of steps before the window for which it remembers the set-points."""

    def __init__(
        self, state: ControlState, name: str, node: Node, window: Window, kept: int, report: Report
    ) -> None:
        self.state, self._name, self._report = state, name, report
        self._points, self._window, self._kept = node.points(), window, kept
        self._known = _known_ranges(node)
        self.benefits: dict[str, float] = {}

    @property
    def values(self) -> dict[str, float]:
        return self.state.set_points

    def take(self, reading: Reading, *, first: bool) -> None:
        """Note the set-points that the plant reports. The `first` ones are where advice starts."""
        step = int(reading.time // self._window.seconds)
        for key in self._points.keys() & reading.set_points.keys():
            self.state.applied.setdefault(step, {})[key] = value = reading.set_points[key]
            if first:
                self.values[key] = value

    def assume_applied(self, step: int) -> None:
        self.state.applied[step] = dict(self.values)

    def forget_before(self, first: int) -> None:
        first -= self._kept
        (earlier,) = self._reported(first - 1, 1)
        later = {step: own for step, own in self.state.applied.items() if step >= first}
        self.state.applied = {first - 1: earlier} | later

    def over(self, first: int, steps: int) -> dict[str, Tensor]:
        """As they were in these steps, but within their ranges, beyond which no model holds."""
        rows, points = self._reported(first, steps), self._points.items()
        return {key: tensor([bounded(point, row[key]) for row in rows]) for key, point in points}

    def outside(self, first: int, steps: int) -> dict[str, float]:
        """Those that were beyond their ranges in any of these steps."""
        own = (one for row in self._reported(first, steps) for one in row.items())
        return {key: value for key, value in own if not is_within(self._points[key], value)}

    def _reported(self, first: int, steps: int) -> list[dict[str, float]]:
        """One that was not reported has stayed as it was."""
        applied, rows = self.state.applied, []
        now = {key: point.value for key, point in self._points.items()}
        for step in sorted(step for step in applied if step < first):
            now = now | applied[step]
        for step in range(first, first + steps):
            rows.append(now := now | applied.get(step, {}))
        return rows

    def as_run(self, period: int) -> dict[str, float]:
        return self._reported(period - 1, 1)[0]

    def path(self, period: int) -> dict[str, Tensor]:
        """From the set-points as run to the advised ones. The loss is differentiated in these."""
        path = {}
        for key, now in self.over(period - 1, 1).items():
            ends = float(now), bounded(self._points[key], self.values[key])
            path[key] = torch.linspace(*ends, PATH, dtype=torch.float64).requires_grad_()
        return path

    def leave_those_outside(self, period: int) -> str | None:
        """Their advice is to stay, and starts afresh once they are back. Returns what to say."""
        outside, reasons = self.outside(period - 1, 1), []
        for key, point in self._points.items():
            if key in outside or not is_within(point, self.values[key]):
                self.values[key] = self.as_run(period)[key]
            if key not in outside:
                self.values[key] = bounded(point, self.values[key])
            else:
                bounds = f"{point.min:g} to {point.max:g}"
                reasons.append(f"{key} is {outside[key]:.4g}, outside its range of {bounds}")
        return "; ".join(reasons) or None

    def hold(self, reason: str | None) -> None:
        if self._points and reason and reason != self.state.held:
            self._report(Event(kind="held", text=f"{self._name} holds its set-points: {reason}"))
        self.state.held = reason if self._points else None

    @torch.no_grad()
    def assess(self, path: Mapping[str, Tensor], loss: Sensitivity) -> None:
        """Each set-point's share of the drop in the loss is its slope's integral along the path."""
        self.benefits = {
            key: float((own[0] - own[-1]) * (_SIMPSON @ loss.slopes[key]))
            for key, own in path.items()
        }

    @torch.no_grad()
    def steer(self, path: Mapping[str, Tensor], exits: Exits, loss: Sensitivity) -> None:
        """Move each set-point, as far as its machine is known.

        The curvature has two parts: the model's own, and that of the loss in the exits.
        """
        advised, reasons = {key: own[-1:].expand(3) for key, own in path.items()}, []
        for key, point in self._points.items():
            if not (nudge := _NUDGE * (point.max - point.min)):
                continue
            now, (low, high), as_run = self.values[key], self._known[key], float(path[key][0])
            if low >= high or not low - 2 * nudge <= as_run <= high + 2 * nudge:
                self.values[key] = as_run
                reasons.append(f"its table does not say what changing {key} from here does")
                continue
            middle = min(max(now, low + nudge), high - nudge)
            below, here, above = exits(advised | {key: middle + nudge * tensor([-1, 0, 1])})
            of_model = loss.exit_slopes @ (below + above - 2 * here)
            of_loss = loss.exit_curvatures @ ((above - below) / 2).square()
            curvature = abs(float(of_model + of_loss)) / nudge**2
            curvature += loss.scale * _LEAST_CURVATURE / (point.max - point.min) ** 2
            wanted = bounded(point, now + self._move(key, float(loss.slopes[key][-1]), curvature))
            self.values[key] = min(max(wanted, low), high)
            if not low <= wanted <= high:
                reasons.append(f"its table ends at {key} = {self.values[key]:.3g}")
        self.hold(None)
        if (limited := "; ".join(reasons) or None) and limited != self.state.limited:
            self._report(Event(kind="held", text=f"{self._name} goes no further: {limited}"))
        self.state.limited = limited

    def _move(self, key: str, slope: float, curvature: float) -> float:
        """A damped Newton step. Its limit shrinks while it swings, as across a purity limit."""
        if not (curvature > 0 and math.isfinite(move := -_NEWTON_SHARE * slope / curvature)):
            return 0
        point, last = self._points[key], self.state.strides.get(key, math.copysign(1, move))
        stride = min(max(abs(last) * (_SHORTER if last * move < 0 else _LONGER), _SHORTEST), 1)
        self.state.strides[key] = math.copysign(stride, move)
        return math.copysign(
            min(abs(move), stride * longest_move(point, self._window.seconds)), move
        )


def longest_move(point: SetPoint, seconds: float) -> float:
    return seconds * (point.rate or (point.max - point.min) / _CROSSING_SECONDS)


def _known_ranges(node: Node) -> dict[str, tuple[float, float]]:
    """A table says nothing beyond its rows, which `twin fit` writes where the logs have been."""
    ranges = {key: (point.min, point.max) for key, point in node.points().items()}
    if not isinstance(node, Separator) or not node.splits:
        return ranges
    own = {key: node.over.get(key, [math.inf, -math.inf]) for key in ranges}
    return {
        key: (max(low, own[key][0]), min(high, own[key][-1])) for key, (low, high) in ranges.items()
    }


def bounded(point: SetPoint, value: float) -> float:
    return min(max(value, point.min), point.max)


def is_within(point: SetPoint, value: float) -> bool:
    """But for the rounding of a controller's 32 bits."""
    return math.isclose(bounded(point, value), value, rel_tol=1e-5)
