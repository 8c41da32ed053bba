"""The `evaluate` command."""

from collections.abc import Sequence
from heapq import nlargest
from typing import TYPE_CHECKING, Annotated

from rich.cells import cell_len
from typer import Option

from orthokeep import vision
from orthokeep.cli import options
from orthokeep.cli.printing import FEW_CLASSES, WIDTH, print_json, print_table, say
from orthokeep.errors import listing

if TYPE_CHECKING:
    from orthokeep.vision.scoring import Evaluation

_MOST_ROWS = 100  # of classes
_MOST_CONFUSIONS = 15
_CORNER = "truth \\ detected"
_GAP = 3  # between a table's columns


def evaluate(
    model: options.ModelFile,
    data: options.Data,
    split: Annotated[
        str | None, Option(metavar="NAME", help="By default test, else val, else the only one.")
    ] = None,
    report: options.Report = None,
    json: options.Json = False,
    device: options.Device = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Score a model on labelled images."""
    scores = vision.evaluate(model, data, split=split, report=report, device=device)
    if json:
        return print_json(scores)
    _print_scores(scores)
    if report:
        say("", f"Wrote the report {report}.")


def _print_scores(scores: "Evaluation") -> None:
    """Of a model with many classes, only those that are labelled or detected."""
    labels, counts = scores["confusion"]["labels"], scores["confusion"]["counts"]
    *classes, background = range(len(labels))
    if len(classes) > FEW_CLASSES:
        detected = [*map(any, zip(*counts, strict=True))]
        classes = [one for one in classes if any(counts[one]) or detected[one]]
    unknown = scores["unknown_classes"]
    own = [(labels[n], scores["classes"][labels[n]]) for n in classes if labels[n] not in unknown]
    if len(own) > _MOST_ROWS:
        own = sorted(own, key=lambda one: one[1]["f1"])[:_MOST_ROWS]
    print_table(
        ["class", "precision", "recall", "F1"],
        ([name, s["precision"], s["recall"], s["f1"]] for name, s in own),
    )
    if better := len(classes) - len(own) - len(unknown):
        say(f"These are the weakest. --json also has the {better} better ones.")
    if left_out := background - len(classes):
        say(f"{left_out} more classes are neither labelled nor detected.")
    totals = {"F1": "f1", "mAP50": "map50", "mAP75": "map75", "mAP": "map"}
    say("", "   ".join(f"{title} {dict(scores)[key]:.3f}" for title, key in totals.items()), "")
    if unknown:
        say(f"Labelled, but not in the model, and so not in these means: {listing(unknown)}", "")
    _print_confusion(labels, counts, [*classes, background])


def _print_confusion(
    labels: Sequence[str], counts: Sequence[Sequence[int]], shown: Sequence[int]
) -> None:
    """As a matrix if that fits, and else as a list of the commonest mistakes."""
    names, digits = [labels[one] for one in shown], len(str(max(map(max, counts))))
    width = max(map(cell_len, [_CORNER, *names])) + sum(
        max(cell_len(n), digits) + _GAP for n in names
    )
    if width <= WIDTH:
        rows = ([labels[truth], *(counts[truth][said] for said in shown)] for truth in shown)
        return print_table([_CORNER, *names], rows)
    wrong = ((t, s) for t in shown for s in shown if t != s and counts[t][s])
    commonest = nlargest(_MOST_CONFUSIONS, wrong, key=lambda pair: counts[pair[0]][pair[1]])
    rows = ([labels[truth], labels[said], counts[truth][said]] for truth, said in commonest)
    print_table(["truth", "most often mistaken for", "objects"], rows, names=2)
