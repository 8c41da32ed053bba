"""How many threads the work uses, and how those wait."""

import math
import os
from collections.abc import MutableMapping
from pathlib import Path

import psutil

_WAITING = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")
_QUOTA = Path("/sys/fs/cgroup/cpu.max")  # a container's: "150000 100000", or "max 100000"


def thread_count() -> int:
    """As `OMP_NUM_THREADS` says, which torch and numpy follow too, or else the usable cores."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    return int(given) if given.isdigit() and int(given) else min(_allowed(), _cores())


def share_the_processor(environment: MutableMapping[str, str] = os.environ) -> None:
    """Set what OpenMP reads when torch is imported. Whatever the user has set stays.

    By default, a thread that waits for the others spins for milliseconds. Beside another busy
    process, it then holds the core that they need, and a small step takes many times as long. The
    same happens with more threads than a container's CPU limit allows.
    """
    if not any(name in environment for name in _WAITING):
        environment["OMP_WAIT_POLICY"] = "passive"
    if _allowed() < _cores() and not any(name in environment for name in _COUNTS):
        environment["OMP_NUM_THREADS"] = str(_allowed())


def _cores() -> int:
    return psutil.cpu_count(logical=False) or 1


def _allowed() -> int:
    """The CPUs that this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else _cores()
    quota, period = _QUOTA.read_text().split() if _QUOTA.exists() else ("max", "")
    return count if quota == "max" else min(count, math.ceil(int(quota) / int(period)))
