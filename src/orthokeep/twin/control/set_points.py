"""A node's set-points: what they have been, and their step down the gradient of the loss."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from orthokeep.plant.description import SetPoint
from orthokeep.twin.gaussians import tensor
from orthokeep.twin.messages import Reading, Record
from orthokeep.twin.topology import Window

_CROSSING_SECONDS = 200  # for a set-point's whole range, where it has no rate limit of its own
_NEWTON_SHARE = 0.4  # all nodes move at once, each as if the others stood still
_LEAST_CURVATURE = 0.05  # over the whole range, so that it does not wander where the loss is flat
_NUDGE = 0.01  # of a set-point's range, for the model's curvature in it


class ControlState(Record):
    set_points: dict[str, float] = {}  # as the node wants them
    applied: dict[int, dict[str, float]] = {}  # as they were, by step


class Trajectory(NamedTuple):
    """Each set-point over one period's window."""

    past: dict[str, Tensor]  # a value for each step
    future: dict[str, Tensor]  # one value for all steps, in which the loss is differentiated
    future_steps: int

    def over_window(self) -> dict[str, Tensor]:
        steps = self.future_steps
        return {key: torch.cat([self.past[key], u.expand(steps)]) for key, u in self.future.items()}

    def with_future(self, key: str, value: float) -> "Trajectory":
        return self._replace(future=self.future | {key: tensor(value)})


class Sensitivity(NamedTuple):
    """How the whole plant's loss depends on one node."""

    slopes: dict[str, float]  # in each set-point
    exit_slopes: Tensor  # in the flows at the exits
    exit_curvatures: Tensor


class Controller:
    def __init__(self, state: ControlState, points: Mapping[str, SetPoint], window: Window) -> None:
        self._state, self._points, self._window = state, points, window
        for key, point in points.items():  # its bounds may have changed since the state was saved
            state.set_points[key] = bounded(point, state.set_points[key])

    @property
    def values(self) -> dict[str, float]:
        return self._state.set_points

    def take(self, reading: Reading) -> None:
        """Note the set-points that the plant reports."""
        step = int(reading.time // self._window.seconds)
        for key in self._points.keys() & reading.set_points.keys():
            value = bounded(self._points[key], reading.set_points[key])
            self._state.applied.setdefault(step, {})[key] = value

    def assume_applied(self, step: int) -> None:
        self._state.applied[step] = dict(self.values)

    def trajectory(self, first: int) -> Trajectory:
        """From the step `first`. A set-point that was not reported has stayed as it was."""
        applied, rows = self._state.applied, []
        now = {key: point.value for key, point in self._points.items()}
        for step in sorted(step for step in applied if step < first):
            now |= applied.pop(step)
        applied[first - 1] = now
        for step in range(first, first + self._window.past):
            rows.append(now := now | applied.get(step, {}))
        past = {key: tensor([row[key] for row in rows]) for key in now}
        future = {key: tensor(u).requires_grad_() for key, u in self.values.items()}
        return Trajectory(past, future, self._window.future)

    @torch.no_grad()
    def steer(
        self,
        trajectory: Trajectory,
        exits: Callable[[Mapping[str, Tensor]], Tensor],
        loss: Sensitivity,
    ) -> None:
        """Move each set-point. `exits` gives the flows at the exits for set-points over the window.

        The curvature has two parts: the model's own, and that of the loss in the exits.
        """
        for key, point in self._points.items():
            if not (nudge := _NUDGE * (point.max - point.min)):
                continue
            now = float(trajectory.future[key].detach())
            middle = min(max(now, point.min + nudge), point.max - nudge)
            low, here, high = (
                exits(trajectory.with_future(key, u).over_window())
                for u in (middle - nudge, middle, middle + nudge)
            )
            of_model = loss.exit_slopes @ (low + high - 2 * here)
            of_loss = loss.exit_curvatures @ ((high - low) / 2).square()
            curvature = float(of_model + of_loss) / nudge**2
            self.values[key] = stepped(
                point, now, loss.slopes[key], curvature, self._window.seconds
            )


def stepped(point: SetPoint, value: float, slope: float, curvature: float, seconds: int) -> float:
    """A damped Newton step, within the rate limit and the bounds."""
    span = point.max - point.min
    if not span or not tensor([slope, curvature]).isfinite().all():
        return value
    most = seconds * (point.rate or span / _CROSSING_SECONDS)
    move = -_NEWTON_SHARE * slope / (abs(curvature) + _LEAST_CURVATURE / span**2)
    return bounded(point, value + min(max(move, -most), most))


def bounded(point: SetPoint, value: float) -> float:
    return min(max(value, point.min), point.max)
