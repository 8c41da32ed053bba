"""The commands that need no image: `history`, `undo`, `classes` and `merge`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.printing import class_list, print_json, say
from orthokeep.cli.reviews import review_lines
from orthokeep.errors import InputError, listing

if TYPE_CHECKING:
    from orthokeep.vision.commands.written import Edited


def history(model: options.ModelFile, json: options.Json = False) -> None:
    """List a model's lessons, the oldest first."""
    entries = vision.history(model)
    if json:
        return print_json(entries)
    if not entries:
        say("It has had no lesson.")
    for number, entry in enumerate(entries, 1):
        lines = [entry["text"]]
        if entry["images"]:
            lines.append(f"Images in {entry['data']}: {listing(entry['images'], 2)}.")
        if objects := entry["objects"]:
            lines.append(f"Objects: {listing(f'{name} {n:,}' for name, n in objects.items())}.")
        lines += review_lines(entry["review"]) if entry["review"] else []
        say(f"{number:<3}{entry['time']}  {entry['id']}, from {entry['parent']}")
        say(*(f"   {line}" for line in lines))


def undo(model: options.ModelFile, out: options.OutModel) -> None:
    """Write a model exactly as it was before its last lesson."""
    _print_edit(vision.undo(model, out), out, "Took back: ")


def classes(
    model: options.ModelFile,
    out: options.OutModel,
    rename: Annotated[
        list[str] | None,
        Option(metavar="OLD=NEW", help="Onto an existing class, this merges them. Repeatable."),
    ] = None,
    remove: Annotated[
        list[str] | None, Option(metavar="CLASS", help="Stop reporting this class. Repeatable.")
    ] = None,
    threshold: Annotated[
        list[str] | None,
        Option(metavar="CLASS=T", help="The score from which this class counts. Repeatable."),
    ] = None,
) -> None:
    """Rename, merge or remove a model's classes, or set their thresholds."""
    usage = "--threshold takes CLASS=T, such as can=0.4"
    thresholds = options.numbers_by_class(threshold or [], usage, for_all=False)
    names = _new_names(rename or [], model)
    result = vision.classes(model, out, rename=names, remove=remove or (), threshold=thresholds)
    _print_edit(result, out)


def merge(
    base: Annotated[Path, Argument(metavar="BASE", help="The model that they all started from.")],
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="Two or more.")],
    out: options.OutModel,
    check: options.Check = None,
    force: options.Force = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Join what several copies of one model have learned."""
    _print_edit(vision.merge(base, models, out, check=check, force=force), out)


def _new_names(pairs: list[str], model: Path) -> dict[str, str]:
    """A name may hold = itself, and then the model's classes decide where a pair divides."""
    known = vision.inspect(model)["classes"] if any(one.count("=") > 1 for one in pairs) else []
    names: dict[str, str] = {}
    for pair in pairs:
        fitting = [name for name in known if pair.startswith(f"{name}=")]
        old = max(fitting, key=len, default=pair.partition("=")[0])
        if not old or not (new := pair[len(old) + 1 :]):
            raise InputError(f"--rename takes OLD=NEW, such as tin=can, not {pair}")
        if names.setdefault(old, new) != new:
            raise InputError(f"--rename gives {old} two names; to split it, use learn --replace")
    return names


def _print_edit(result: "Edited", out: Path, lead: str = "") -> None:
    say(lead + result["entry"]["text"], f"Wrote {out}, which has {class_list(result['classes'])}.")
