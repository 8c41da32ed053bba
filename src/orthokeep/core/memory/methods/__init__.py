"""The methods. Each file here is one: it has the method's name, and defines `METHOD`."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orthokeep.core.memory.base import LayerMemory


def method_named(name: str) -> "type[LayerMemory]":
    return import_module(f"{__name__}.{name}").METHOD
