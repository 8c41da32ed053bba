"""The names of the methods, found without importing them, or torch."""

import pkgutil
from pathlib import Path

NAMES = sorted(one.name for one in pkgutil.iter_modules([str(Path(__file__).with_name("methods"))]))
