"""All that a node carries from one period to the next, and the file that a restart resumes from.

Each part of a node declares its own state. The file is one flat object with the keys of them all.
"""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

import torch
from pydantic import Field

from orthokeep.errors import InputError, validating
from orthokeep.io.files import read_text, write_text
from orthokeep.plant.description import Description, Feed
from orthokeep.twin.calibration.lead import LeadState
from orthokeep.twin.calibration.relay import RelayState
from orthokeep.twin.camera.state import CameraLearningState, CameraSensorState, CameraState
from orthokeep.twin.control.set_points import ControlState
from orthokeep.twin.estimate.cusum import Cusum, CusumState
from orthokeep.twin.estimate.estimator import EstimatorState, first_estimate
from orthokeep.twin.estimate.feeds import FeedLevels
from orthokeep.twin.estimate.hand_samples import HandSamplesState
from orthokeep.twin.estimate.history import HistoryState
from orthokeep.twin.estimate.model_drift import MODEL, DriftState
from orthokeep.twin.estimate.offsets import USUAL_ERROR, ModelOffsets, contrasts
from orthokeep.twin.estimate.parameters import ParametersState
from orthokeep.twin.estimate.sensors import SensorsState
from orthokeep.twin.gaussians import Gaussian, identity, zeros
from orthokeep.twin.learning.model_update import ModelUpdateState
from orthokeep.twin.materials import MaterialsState, catalogue
from orthokeep.twin.messages import Record
from orthokeep.twin.topology import Topology

Part = TypeVar("Part", bound=Record)


class Progress(Record):
    """The state of the node itself."""

    setup: str  # all of the plant file that the arrays' shapes depend on
    run: str = ""
    former_runs: list[str] = []  # whose late messages are ignored
    period: int | None = None  # the last that was begun
    age: int = 0  # in periods


@dataclass
class Checkpoint:
    progress: Progress
    materials: MaterialsState
    estimator: EstimatorState
    parameters: ParametersState
    control: ControlState
    history: HistoryState = field(default_factory=HistoryState)
    sensors: SensorsState = field(default_factory=SensorsState)
    drift: DriftState = field(default_factory=DriftState)
    samples: HandSamplesState = field(default_factory=HandSamplesState)
    unseen: CusumState = field(default_factory=CusumState)
    camera: CameraState | None = None
    model_update: ModelUpdateState | None = None
    relay: RelayState = field(default_factory=RelayState)
    lead: LeadState | None = None

    @classmethod
    def fresh(cls, plant: Description, topology: Topology, name: str) -> "Checkpoint":
        """That of a node which has not run yet."""
        node, declared = plant.nodes[name], catalogue(plant)
        known, points = [*declared.values()], node.points()
        setup = [topology.inlets[name], topology.exits[name], [*points], vars(topology.window)]
        nothing = ParametersState(slow_mean=zeros(0), slow_covariance=zeros(0, 0))
        slow = FeedLevels(nothing, node) if isinstance(node, Feed) else ModelOffsets(nothing, node)
        mean, covariance = slow.prior(known)
        return cls(
            Progress(setup=json.dumps(setup)),
            MaterialsState(materials=[*declared]),
            first_estimate(topology, name, known),
            ParametersState(slow_mean=mean, slow_covariance=covariance),
            ControlState(set_points={key: point.value for key, point in points.items()}),
        )

    @classmethod
    def load(cls, path: Path, fresh: "Checkpoint") -> "Checkpoint":
        """`fresh` is that of the same node."""
        text = read_text(path)
        with validating(f"{path}: damaged or of a newer orthokeep; remove it to start afresh"):
            file = _File.model_validate_json(text)
        if file.version == 1:
            _migrate(file, fresh)
        slots = [
            len(a.slow_mean) // len(b.materials)
            for a, b in ((file, file), (fresh.parameters, fresh.materials))
        ]
        if json.loads(file.setup) != json.loads(fresh.progress.setup) or slots[0] != slots[1]:
            raise InputError(
                f"{path}: is the state of a node with other exits, set-points or time steps; "
                "remove it to start afresh"
            )
        sensors, drift, unseen = dict[str, Cusum](), dict[str, Cusum](), dict[str, Cusum]()
        for name, cusum in file.watches.items():
            (drift if name == MODEL else unseen if "." in name else sensors)[name] = cusum
        camera = None
        if sight := file.sight:
            camera = CameraState(_part(CameraSensorState, sight), _part(CameraLearningState, sight))
        return cls(
            _part(Progress, file),
            _part(MaterialsState, file),
            _part(EstimatorState, file),
            _part(ParametersState, file),
            _part(ControlState, file),
            _part(HistoryState, file),
            _part(SensorsState, file, watches=sensors),
            _part(DriftState, file, watches=drift),
            _part(HandSamplesState, file),
            CusumState(watches=unseen),
            camera,
            file.practice,
            _part(RelayState, file),
            file.lead,
        )

    def save(self, path: Path) -> None:
        parts = self.progress, self.materials, self.estimator, self.parameters, self.control
        keys = _keys(*parts, self.history, self.sensors, self.drift, self.samples, self.relay)
        keys["watches"] = self.sensors.watches | self.drift.watches | self.unseen.watches
        sight = _StoredCamera.model_construct(**_keys(*self.camera)) if self.camera else None
        file = _File.model_construct(
            **keys, sight=sight, practice=self.model_update, lead=self.lead
        )
        write_text(path, file.model_dump_json())

    def flagged(self) -> list[str]:
        return self.sensors.flagged() + self.drift.flagged() + self.unseen.flagged()


class _StoredCamera(CameraSensorState, CameraLearningState):
    seen: object = Field(None, exclude=True)  # Up to version 2, the boxes of the last frames.


class _File(
    RelayState,
    HandSamplesState,
    HistoryState,
    DriftState,
    SensorsState,
    ControlState,
    ParametersState,
    EstimatorState,
    MaterialsState,
    Progress,
):
    version: Literal[1, 2, 3] = 3
    sight: _StoredCamera | None = None
    practice: ModelUpdateState | None = None
    lead: LeadState | None = None


def _migrate(file: _File, fresh: Checkpoint) -> None:
    """In version 1, the window reached into the future, and offsets ignored the set-points."""
    *others, window = json.loads(file.setup)
    past, window["lag"] = 2 * window["lag"] + 1, json.loads(fresh.progress.setup)[-1]["lag"]
    window.pop("future", None)
    file.setup, steps, count = (
        json.dumps([*others, window]),
        2 * window["lag"] + 1,
        len(file.materials),
    )
    kept = torch.arange(past - steps, past).clamp(min=0)
    file.flows = file.flows[kept]
    for one in file.forecasts:
        one.vector, one.matrix = Gaussian(*one.arrays()).part(
            torch.arange(len(one.arrays()[0])).view(-1, len(one.materials))[kept].flatten()
        )
    if file.forecasts:  # so it is no feed
        exits, slots = (
            len(file.slow_mean) // count,
            len(fresh.parameters.slow_mean) // len(fresh.materials.materials),
        )
        ways = (
            torch.einsum("ew,mn->wmen", contrasts(exits), identity(count)).flatten(2).flatten(0, 1)
        )
        constant = Gaussian(file.slow_mean, file.slow_covariance).through(ways)
        others = zeros(max(slots * count - len(ways), 0))
        file.slow_mean = torch.cat([constant.mean, others])
        file.slow_covariance = torch.block_diag(
            constant.covariance, (others + USUAL_ERROR**2).diag()
        )


def _part(kind: type[Part], whole: Record, **instead: object) -> Part:
    return kind.model_validate({key: getattr(whole, key) for key in kind.model_fields} | instead)


def _keys(*parts: Record) -> dict[str, Any]:
    return {key: value for part in parts for key, value in part}
