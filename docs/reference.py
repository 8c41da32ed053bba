"""Writes reference.md from the commands' help and the public functions' docstrings."""

import inspect
import re
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import typer

from orthokeep.cli import app

PAGE = Path(__file__).with_suffix(".md")
PACKAGES = ("", ".vision", ".page", ".twin", ".plant", ".study")
INTRODUCTION = """# Reference

`python docs/reference.py` writes this page from the code. `--help` says the same.

## Commands

Results go to standard output, and progress to standard error. Every command that has them takes
`--seed` (0), `--json`, and `--device`, which is CUDA where that works.
"""
_SHARED = {"--seed", "--json", "--device"}


def commands(group: object, name: str) -> Iterator[str]:
    for word, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, f"{name} {word}")
            continue
        arguments = [one for one in command.params if one.param_type_name == "argument"]
        usage = (one.name.upper() if one.required else f"[{one.name.upper()}]" for one in arguments)
        yield f"### `{' '.join([name, word, *usage])}`\n\n{inspect.cleandoc(command.help)}\n"
        options = [one for one in command.params if one not in arguments]
        lines = [f"- {option(one)}\n" for one in options if one.opts[0] not in _SHARED]
        yield from ["".join(lines)] if lines else []


def option(one: object) -> str:
    flags = " / ".join([*one.opts, *one.secondary_opts])
    value = "" if one.is_flag else f" {one.metavar or one.name.upper()}"
    plain = isinstance(one.default, str | int | float | Path) and not one.is_flag
    default = f" Default: `{one.default}`." if plain else ""
    return f"`{flags}{value}`{': ' + one.help if one.help else ''}{default}"


def functions() -> Iterator[str]:
    """The arguments are described only where no command's options say the same."""
    with_commands = {*typer.main.get_command(app).commands, "watch", "run_twin", "run_live"}
    shown = set()
    for package in (import_module(f"orthokeep{suffix}") for suffix in PACKAGES):
        lines = []
        for name in package.__all__:
            if (member := getattr(package, name)) in shown:
                continue
            shown.add(member)
            summary, *rest = (inspect.getdoc(member) or "").split("\n\n")
            lines.append(f"- `{name}{signature(member)}`: {' '.join(summary.split())}\n")
            if name not in with_commands or package.__name__ == "orthokeep":
                described = "".join(part for part in rest if part.startswith("Args:"))
                pairs = re.findall(r"^    (\w[\w, ]*): (.*(?:\n {8}.*)*)", described, re.MULTILINE)
                lines += [f"  - `{key}`: {' '.join(text.split())}\n" for key, text in pairs]
        yield f"### `{package.__name__}`\n\n{''.join(lines)}"


def signature(member: object) -> str:
    """With the parameters that have no default, and a mark for the others."""
    if inspect.isclass(member):
        return ""
    parameters = inspect.signature(member).parameters.values()
    needed = [one.name for one in parameters if one.default is one.empty]
    return f"({', '.join(needed + ['...'] * (len(needed) < len(parameters)))})"


def page() -> str:
    python = (
        "## Python\n\nA function that is also a command takes that command's options as keywords.\n"
    )
    parts = [
        INTRODUCTION,
        *commands(typer.main.get_command(app), "orthokeep"),
        python,
        *functions(),
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
