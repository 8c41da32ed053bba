"""What a benchmark is given: its inputs, and the one cache."""

import ast
import json
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from hashlib import sha256
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock

import orthokeep

SEEDS = (0, 1, 2)

_HERE = Path(__file__).parent
# A process's peak of RAM starts at its parent's, so the parent must be a small one.
_MEASURING = """
import resource, subprocess, sys
subprocess.check_call(sys.argv[1:])
used = resource.getrusage(resource.RUSAGE_CHILDREN)
print("\\n", used.ru_utime + used.ru_stime, used.ru_maxrss)
"""


@dataclass(frozen=True)
class Bench:
    """An entry's key is its function, its arguments, and the code that made it."""

    inputs: Path | None
    cache: Path

    def data(self, name: str) -> Path:
        return self.inputs / "data" / name

    def folder(self, work: Callable[..., object], *arguments: object) -> Path:
        """The one in which `work(bench, folder, *arguments)` has run."""
        key = repr((_code_of(work.__module__), self.inputs, arguments))
        folder = self.cache / f"{work.__name__}-{sha256(key.encode()).hexdigest()[:16]}"
        self.cache.mkdir(parents=True, exist_ok=True)
        with FileLock(folder.with_suffix(".lock")):
            if not (folder / "result.json").exists():
                print(time.strftime("%X"), work.__name__, *arguments, file=sys.stderr, flush=True)
                shutil.rmtree(folder, ignore_errors=True)
                folder.mkdir()
                result = json.dumps(work(self, folder, *arguments))
                (folder / "result.json").write_text(result)
        return folder

    def result(self, work: Callable[..., object], *arguments: object) -> Any:
        """What that returned, which must be JSON."""
        return json.loads((self.folder(work, *arguments) / "result.json").read_text())


class Cost(NamedTuple):
    seconds: float
    cpu_seconds: float
    gigabytes: float  # at its peak
    output: str


def python(*arguments: object, executable: object = sys.executable) -> Cost:
    """Run a program as a user would, start-up included."""
    start, command = time.perf_counter(), [*map(str, (executable, *arguments))]
    printed = subprocess.check_output([sys.executable, "-c", _MEASURING, *command], text=True)
    output, _, used = printed.rstrip().rpartition("\n")
    cpu_seconds, peak = map(float, used.split())
    gigabytes = peak * (1 if sys.platform == "darwin" else 1024) / 1e9
    return Cost(time.perf_counter() - start, cpu_seconds, gigabytes, output)


def command(*arguments: object) -> Cost:
    return python("-m", "orthokeep", *arguments)


@cache
def _code_of(module: str) -> str:
    """A digest of orthokeep, and of a benchmark and its imports, but for their tables."""
    digest, names = sha256(), [module.rpartition(".")[2]]
    for path in sorted(Path(orthokeep.__file__).parent.rglob("*.*")):
        if path.suffix != ".pyc":
            digest.update(path.read_bytes())
    for name in names:
        text = (_HERE / f"{name}.py").read_text()
        names += sorted({*re.findall(r"from benchmarks\.(\w+) import", text)} - {*names, "tables"})
        parts = (one for one in ast.parse(text).body if getattr(one, "name", "") != "tables")
        digest.update("".join(map(ast.dump, parts)).encode())
    return digest.hexdigest()
