"""Running a graph in ONNX Runtime."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnxruntime
from numpy.typing import NDArray

from orthokeep.arrays import Floats, Named
from orthokeep.errors import InputError
from orthokeep.threads import thread_count
from orthokeep.vision.models.onnx.frozen import FrozenGraph

_SUFFIX = "ExecutionProvider"
_REMOTE = "Azure"  # it calls a service, and runs nothing here
_FATAL_ONLY = 4  # An error is raised anyway.


def providers(device: str | None) -> list[Any]:
    """The one that is named, or else CUDA's if it is installed. The CPU's takes what is left.

    No other is chosen by itself, since some fail on graphs whose shapes depend on the image.
    """
    names = [name.removesuffix(_SUFFIX) for name in onnxruntime.get_available_providers()]
    known = {name.lower(): name + _SUFFIX for name in names if name != _REMOTE}
    kind, _, number = (device or ("cuda" if "cuda" in known else "cpu")).lower().partition(":")
    if kind not in known or (number and not number.isdigit()):
        raise InputError(f"device {device!r} is not available: ONNX Runtime has {', '.join(known)}")
    chosen = [] if kind == "cpu" else [(known[kind], {"device_id": number} if number else {})]
    return [*chosen, known["cpu"]]


def planes_of(image: NDArray[np.uint8]) -> Floats:
    """(1, 3, height, width), from 0 to 1."""
    planes = np.ascontiguousarray(image.transpose(2, 0, 1))
    return np.divide(planes[None], 255, dtype=np.float32)


class Session:
    """It starts on its first run, since many commands need none."""

    def __init__(
        self, graph: bytes | FrozenGraph, device: str | None = "cpu", *, keeps_ram: bool = False
    ) -> None:
        """One that `keeps_ram` between its runs is faster. None does if its graph is on disk."""
        self.graph, self.device, self._providers = graph, device, providers(device)
        self._keeps_ram = keeps_ram
        self._open: tuple[Any, Named] | None = None  # with the weights that it takes as inputs

    def on(self, device: str | None) -> "Session":
        same = device == self.device
        return self if same else Session(self.graph, device, keeps_ram=self._keeps_ram)

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Feeds that the graph does not take are ignored."""
        with _explained():
            session, matrices = self._open = self._open or self._started()
            feeds = {**feeds, **matrices}
            return session.run(None, {one.name: feeds[one.name] for one in session.get_inputs()})

    def close(self) -> None:
        """Free its RAM, until the next run."""
        self._open = None

    def _started(self) -> tuple[Any, Named]:
        graph, keeps_ram, matrices = self.graph, self._keeps_ram, Named()
        if isinstance(graph, FrozenGraph) and graph.on_disk and len(self._providers) == 1:
            (graph, matrices), keeps_ram = graph.with_matrices_as_inputs(), False
        elif isinstance(graph, FrozenGraph):
            graph = graph.content()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count(), _FATAL_ONLY
        # Several sessions and numpy take turns, so none may hold on to a core.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = keeps_ram
        return onnxruntime.InferenceSession(graph, options, self._providers), matrices


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError:
        raise
    except Exception as error:  # The runtime's errors share no other base class.
        raise InputError(f"ONNX Runtime cannot run the model: {error}") from error
