"""The exceptions that orthokeep raises, and warnings."""

import inspect
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from pydantic import ValidationError

# Control codes, overrides of the writing direction, and the bytes of a file name that is not UTF-8.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


class InputError(ValueError):
    """A file, argument or model that cannot be used. The message names it and the cause."""


class WriteError(InputError):
    """A file could not be written, as on a full disk. It may work later."""


class ForgettingError(Exception):
    """A check found that learning would cost the old classes more than was allowed."""


def warn(message: str) -> None:
    """Warn at the line of the user's code that led here."""
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(("orthokeep.", "torch.")):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, stacklevel=level)


def printable(text: object) -> str:
    """With escapes in place of what would steer a terminal, or is no character at all."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), str(text))


def listing(names: Iterable[str], most: int = 8) -> str:
    """Join names for a one-line message."""
    names = list(names)
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


@contextmanager
def validating(source: object) -> Iterator[None]:
    """Report pydantic's first complaint as an `InputError` about `source`."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        key = ".".join(str(part) for part in first["loc"] if part != "[key]")
        cause = first["msg"].removeprefix("Value error, ")
        raise InputError(f"{source}: {key}: {cause}" if key else f"{source}: {cause}") from error


@contextmanager
def about(source: object) -> Iterator[None]:
    """Put the name of a file in front of what the block complains of."""
    with validating(source):
        try:
            yield
        except WriteError:
            raise
        except InputError as error:
            raise InputError(f"{source}: {error}") from error


@contextmanager
def extra(name: str) -> Iterator[None]:
    """Around the imports that an optional extra provides."""
    try:
        yield
    except ImportError as error:
        package = "." if has_torch() else "./edge"
        raise InputError(
            f"{error.name} is not installed; in orthokeep's folder, run: "
            f"pip install '{package}[{name}]'"
        ) from error


def has_torch() -> bool:
    """The package orthokeep-edge comes without it."""
    return find_spec("torch") is not None
