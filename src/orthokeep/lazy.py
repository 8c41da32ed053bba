"""Module attributes that import their home on first use (PEP 562)."""

from collections.abc import Callable
from importlib import import_module


def lazy_names(
    package: str, modules: dict[str, list[str]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for a package that exports these names of these submodules."""
    homes = {name: module for module, names in modules.items() for name in names}

    def getattr_(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(import_module(f"{package}.{homes[name]}"), name)

    return getattr_, lambda: sorted(homes)
