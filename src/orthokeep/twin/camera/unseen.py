"""Detecting a material that passes a camera whose detector has no class for it."""

import torch

from orthokeep.twin.estimate.cusum import Cusum, CusumState
from orthokeep.twin.estimate.horizon import Horizon
from orthokeep.twin.gaussians import Gaussian, Likelihood
from orthokeep.twin.materials import Properties
from orthokeep.twin.messages import Band, Event, Report

SPAN_STEPS = 3  # over which a mass is taken. In single steps, the conveyor's delay blurs it.
_VAGUE = 10  # objects a second, as the deviation of a flow of which nothing is known


class UnseenMaterials:
    """It flags each such material as `camera.MATERIAL`."""

    def __init__(self, state: CusumState, node: str, report: Report) -> None:
        self._watches, self._node, self._report = state.watches, node, report

    def observe(self, material: str, mass: Band | None) -> bool:
        """Test the mass that the plant says has passed, and tell if the material is flagged."""
        before = self._watches.get(_key(material), Cusum())
        self._keep(material, now := before.after(mass and (max(mass[0], 0), mass[1])))
        return now.flagged

    def flag(self, material: str) -> None:
        self._keep(material, Cusum(flagged=True))

    def forget(self, material: str) -> None:
        self._watches.pop(_key(material), None)

    def _keep(self, material: str, now: Cusum) -> None:
        if now.flagged and not self._watches.get(_key(material), Cusum()).flagged:
            cause = f"{material} passes, and it sees none"
            text = f"{self._node}.camera disagrees with the plant: {cause}"
            self._report(Event(kind="flagged", text=text))
        self._watches[_key(material)] = now


def mass_downstream(
    material: Properties, upstream: Gaussian, downstream: Likelihood, at: Horizon
) -> Band | None:
    """The kilograms that the nodes downstream say passed in the last steps that are final.

    What is known `upstream` counts only for the other materials. None if they cannot tell.
    """
    window, own = at.window, torch.zeros_like(at.flows)
    own[:, at.names.index(material.name)] = 1
    others, vague = 1 - own.flatten(), (_VAGUE * material.mass) ** 2
    covariance = upstream.covariance * others * others[:, None] + (vague * (1 - others)).diag()
    belief = Gaussian(upstream.mean * others, covariance).given(downstream)
    own[: window.lag + 1 - SPAN_STEPS] = own[window.lag + 1 :] = 0
    mean, variance = (float(part) for part in belief.through(own.view(1, -1)))
    if variance > vague / 10:
        return None
    return mean * window.seconds, variance**0.5 * window.seconds


def _key(material: str) -> str:
    return f"camera.{material}"
