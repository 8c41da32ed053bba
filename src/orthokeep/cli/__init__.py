"""The command line: parse, call, print. Nothing here imports torch until a command runs."""

import atexit
import errno
import gc
import sys
import warnings
from io import TextIOWrapper

import typer

from orthokeep.cli import studies, twins, vision
from orthokeep.errors import ForgettingError, InputError, WriteError, has_torch, printable
from orthokeep.progress import console
from orthokeep.threads import share_the_processor

_PASSING = errno.ENOSPC, errno.EDQUOT, errno.EIO, errno.ENOMEM  # which a restart may outlast
_OBJECTS_BETWEEN_COLLECTIONS = 20_000
_NEEDS_ALL = "this command needs the full orthokeep, with PyTorch; orthokeep-edge does not have it"

app = typer.Typer(
    help="Teach a trained model something new, on the device, without it forgetting.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(vision.app)
app.add_typer(studies.app)
app.add_typer(twins.app, name="twin")


def main() -> None:
    share_the_processor()
    if isinstance(sys.stdout, TextIOWrapper):  # A Windows code page lacks most scripts.
        sys.stdout.reconfigure(errors="backslashreplace")
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: _say("warning", message)
        try:
            app(prog_name="orthokeep")
        except (InputError, OSError) as error:
            _say("error", error)
            passing = isinstance(error, WriteError) or getattr(error, "errno", 0) in _PASSING
            sys.exit(1 if passing else 2)
        except ModuleNotFoundError:
            if has_torch():
                raise
            _say("error", _NEEDS_ALL)
            sys.exit(2)
        except ForgettingError as error:
            _say("refused", error)
            sys.exit(3)


def program() -> None:
    """`main` in a process of its own, whose garbage collector is therefore ours to set.

    By default that walks through all of torch's objects several times while they are imported,
    and again at exit.
    """
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(gc.freeze)
    main()


def _say(kind: str, message: object) -> None:
    console.out(printable(f"{kind}: {' '.join(str(message).splitlines())}"), highlight=False)
