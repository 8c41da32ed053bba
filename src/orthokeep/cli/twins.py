"""The commands of the twin."""

from pathlib import Path
from time import localtime, strftime
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option, Typer

from orthokeep import study, twin
from orthokeep.cli import options
from orthokeep.cli.printing import print_json, print_table, say
from orthokeep.cli.stopping import until_interrupted
from orthokeep.errors import printable
from orthokeep.progress import console

if TYPE_CHECKING:
    from orthokeep.twin.messages import Status

app = Typer(help="Fuse a plant's measurements and optimise its set-points.", no_args_is_help=True)

_ADVICE_SECONDS = 60
_BROKER = "mqtt://[USER@]HOST[:PORT], or mqtts://. A password goes in ORTHOKEEP_BROKER_PASSWORD."


@app.command()
def run(
    plant: Annotated[
        Path | None, Argument(metavar="[PLANT.toml]", help="By default, the paper's plant.")
    ] = None,
    out: Annotated[Path, Option(metavar="DIR", help="For the tables and the report.")] = Path(
        "twin"
    ),
    seconds: Annotated[
        int | None, Option(metavar="N", help="Of plant time. By default, the plant file's.")
    ] = None,
    readings: Annotated[
        Path | None, Option(metavar="FILE", help="Recorded readings, in place of the simulator.")
    ] = None,
    quality: Annotated[Path | None, Option(metavar="FILE", help="Hand-sorted masses.")] = None,
    advisory: Annotated[bool, Option("--advisory", help="Only print the set-points.")] = False,
    broker: Annotated[
        str | None, Option(metavar="URL", help=f"Play the plant for `twin node`s: {_BROKER}")
    ] = None,
    ca_file: options.CaFile = None,
    seed: options.Seed = 0,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Run all nodes against the simulator or recorded readings, and write a report."""
    _use_one_thread()
    result = twin.run_twin(
        plant,
        out,
        seconds=seconds,
        readings=readings,
        quality=quality,
        advisory=advisory,
        broker=broker,
        ca_file=ca_file,
        seed=seed,
        report=lambda time, status: _tell(
            f"{time:>6} s", status, advise=advisory and time % _ADVICE_SECONDS == 0
        ),
    )
    say(f"Ran {result['seconds']} seconds of plant time.")
    if result["loss"]:
        say("")
        title = "advice" if advisory or readings else "value"
        print_table(["set-point", title], result["set_points"].items())
    if result["to_do"]:
        say("", *result["to_do"])
    say(
        "",
        f"Flagged: {', '.join(result['flagged']) or 'nothing'}",
        f"Report:  {out / 'report.html'}",
    )


@app.command()
def demo(
    out: Annotated[Path, Option(metavar="DIR", help="For the models and the report.")] = Path(
        "twin-demo"
    ),
    model: Annotated[
        Path | None,
        Option("--model", metavar="MODEL", help="A detector of the simulated objects but cans."),
    ] = None,
    seed: options.Seed = 0,
) -> None:
    """Watch a camera count for the twin, miss a new material, and learn it from hand sorts."""
    shown = study.twin_demo(
        out, model=model, seed=seed, report=lambda at, own: _tell(f"{at:>6} s", own, advise=False)
    )
    if shown["errors"]:
        header = ["kg/s of", "true flow", "error before the lesson", "error after it"]
        rows = (
            [e["material"], *(f"{e[k]:.4f}" for k in ("flow", "before", "after"))]
            for e in shown["errors"]
        )
        print_table(header, rows)
    else:
        say("The camera learned nothing.")
    say("", f"Report: {out / 'report.html'}")


@app.command()
def fit(
    plant: Annotated[
        Path, Argument(metavar="PLANT.toml", help="With a first guess of the splits.")
    ],
    readings: Annotated[Path, Option(metavar="FILE", help="The logs, as CSV or a workbook.")],
    out: Annotated[Path, Option(metavar="FITTED.toml", help="The plant file to write.")],
    quality: Annotated[Path | None, Option(metavar="FILE", help="Hand-sorted masses.")] = None,
    json: options.Json = False,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Learn each machine's splits from logs and hand sorts."""
    result = twin.fit_twin(plant, out, readings=readings, quality=quality)
    if json:
        return print_json(result)
    say(f"Used {result['minutes']} steady minutes and {result['hand_sorts']} hand sorts.")
    for name, ranges in result["machines"].items():
        over = "".join(
            f", for {key} from {low:g} to {high:g}" for key, (low, high) in ranges.items()
        )
        say(f"Fitted {name}{over}.")
    if result["unknown"]:
        say("", "What the data cannot tell:", *(f"  {text}" for text in result["unknown"]))
    say("", f"Wrote {out}.")


@app.command()
def live(
    plant: Annotated[Path, Argument(metavar="PLANT.toml", help="Its [tags] name the signals.")],
    url: Annotated[
        str, Argument(metavar="URL", help="opc.tcp://HOST:PORT, or mqtt:// or mqtts://HOST[:PORT].")
    ],
    apply: Annotated[bool, Option("--apply", help="Write the set-points to the plant.")] = False,
    publish: Annotated[
        bool, Option("--publish", help="Give the estimates, flags and advice to it as tags.")
    ] = False,
    out: Annotated[Path, Option(metavar="DIR", help="For the report and the state.")] = Path(
        "twin"
    ),
    quality: Annotated[
        Path | None, Option(metavar="FILE", help="Hand-sorted masses, read again as it changes.")
    ] = None,
    ca_file: options.CaFile = None,
    security: Annotated[
        str | None, Option(metavar="POLICY,MODE,CERT,KEY", help="To sign or encrypt OPC UA.")
    ] = None,
    encoding: options.Encoding = "utf-8",
) -> None:
    """Follow a running plant, and keep its report current. By default it only advises."""
    _use_one_thread()

    def tell(time: int, status: "Status") -> None:
        when = strftime("%H:%M:%S", localtime(time))
        _tell(when, status, advise=time % _ADVICE_SECONDS < time / status.period)

    say(f"The report will be {out / 'report.html'}. Stop with Ctrl-C.")
    with until_interrupted() as stop:
        own: dict[str, Any] = {"ca_file": ca_file, "security": security, "quality": quality}
        twin.run_live(plant, url, out, apply=apply, publish=publish, report=tell, stop=stop, **own)


@app.command()
def hand_back(
    set_point: Annotated[str, Argument(metavar="NODE.KEY", help="One that someone has moved.")],
    out: Annotated[
        Path, Option("--out", "--state", metavar="DIR", help="As `live` or `node` was given.")
    ] = Path("twin"),
) -> None:
    """Let the twin write a set-point again after an override."""
    twin.hand_back(out, set_point)
    say(f"Handed {set_point} back. The twin goes on from the value that it has now.")


@app.command()
def node(
    plant: Annotated[Path, Argument(metavar="PLANT.toml", help="The same file for all nodes.")],
    name: Annotated[str, Argument(metavar="NAME", help="The node to run.")],
    broker: Annotated[str, Option(metavar="URL", help=_BROKER)],
    state: Annotated[Path, Option(metavar="DIR", help="For what it resumes from.")] = Path(
        "twin-state"
    ),
    apply: Annotated[
        bool, Option("--apply/--advisory", help="Publish the set-points, or only print them.")
    ] = False,
    ca_file: options.CaFile = None,
) -> None:
    """Run one node over MQTT, until it is stopped."""
    _use_one_thread()
    twin.serve(
        plant,
        name,
        broker,
        state=state,
        advisory=not apply,
        ca_file=ca_file,
        report=lambda status: _tell(f"period {status.period}", status, advise=not apply),
    )


def _use_one_thread() -> None:
    """A node's matrices are small, and several nodes may share a processor."""
    import torch

    torch.set_num_threads(1)


def _tell(when: str, status: "Status", *, advise: bool) -> None:
    for event in status.events:
        console.out(printable(f"{when}  {event.text}"), highlight=False)
    for key, value in status.set_points.items() if advise else ():
        say(f"{when}  advice: {status.node}.{key} = {value:.3f}")
