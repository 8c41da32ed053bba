"""Running a graph in ONNX Runtime."""

from collections.abc import Mapping
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from orthokeep.errors import InputError
from orthokeep.threads import thread_count

_SUFFIX = "ExecutionProvider"
_REMOTE = "Azure"  # it calls a service, and runs nothing here
_ERRORS_ONLY = 3


def providers(device: str | None) -> list[Any]:
    """All that are installed, the fastest first, or the one that is named. The CPU's comes last."""
    names = [name.removesuffix(_SUFFIX) for name in onnxruntime.get_available_providers()]
    known = {name.lower(): name + _SUFFIX for name in names if name != _REMOTE}
    if device is None:
        return [*known.values()]
    kind, _, number = device.lower().partition(":")
    if kind not in known or (number and not number.isdigit()):
        raise InputError(f"device {device!r} is not available: ONNX Runtime has {', '.join(known)}")
    chosen = [] if kind == "cpu" else [(known[kind], {"device_id": number} if number else {})]
    return [*chosen, known["cpu"]]


class Session:
    """It starts on its first run, since many commands need none."""

    def __init__(self, graph: bytes, device: str | None = "cpu") -> None:
        self.graph, self.device, self._providers = graph, device, providers(device)
        self._session: Any = None

    def __call__(self, feeds: Mapping[str, NDArray[Any]]) -> list[NDArray[Any]]:
        """Feeds that the graph does not take are ignored."""
        session = self._session = self._session or self._started()
        return session.run(None, {one.name: feeds[one.name] for one in session.get_inputs()})

    def close(self) -> None:
        """Free its RAM, until the next run."""
        self._session = None

    def _started(self) -> Any:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = thread_count(), _ERRORS_ONLY
        # Several sessions and numpy take turns, so none may hold on to a core or to RAM.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = options.enable_mem_pattern = False
        try:
            session = onnxruntime.InferenceSession(self.graph, options, self._providers)
        except Exception as error:  # The runtime's errors share no other base class.
            raise InputError(f"ONNX Runtime cannot run the model: {error}") from error
        return session
