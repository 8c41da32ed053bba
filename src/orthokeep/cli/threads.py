"""How many threads the commands use, and how those wait."""

import os
from collections.abc import MutableMapping

import loky
import psutil

_WAITING = ("OMP_WAIT_POLICY", "GOMP_SPINCOUNT", "KMP_BLOCKTIME")
_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS")


def share_the_processor(environment: MutableMapping[str, str] = os.environ) -> None:
    """Set what OpenMP reads when torch is imported. Whatever the user has set stays.

    By default, a thread that waits for the others spins for milliseconds. Beside another busy
    process, it then holds the core that they need, and a small step takes many times as long. The
    same happens with more threads than a container's CPU limit allows.
    """
    if not any(name in environment for name in _WAITING):
        environment["OMP_WAIT_POLICY"] = "passive"
    allowed, cores = loky.cpu_count(), psutil.cpu_count(logical=False) or 1
    if allowed < cores and not any(name in environment for name in _COUNTS):
        environment["OMP_NUM_THREADS"] = str(allowed)
