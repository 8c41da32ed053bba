"""The settings of a memory, as `remember` takes them and as files record them."""

from typing import Annotated

from pydantic import BaseModel, ByteSize, Field, PositiveInt, field_validator

from orthokeep.core.memory import method_names
from orthokeep.errors import InputError, validating

_AUTO_METHOD = "input"
_AUTO_BUDGET = "8MB"

_Positive = Annotated[float, Field(gt=0, allow_inf_nan=False)]


class Settings(BaseModel, frozen=True):
    method: str
    budget: Annotated[ByteSize, Field(gt=0)] | None = None
    samples: PositiveInt | None = None
    damping: _Positive = 0.05
    alpha: _Positive | None = None
    rank: PositiveInt = 32
    omega: Annotated[float, Field(ge=0, allow_inf_nan=False)] = 0.5

    @field_validator("method")
    @classmethod
    def _known(cls, name: str) -> str:
        if name not in method_names.NAMES:
            raise ValueError(f"{name!r} is not one of auto, {', '.join(method_names.NAMES)}")
        return name

    @property
    def shift(self) -> float:
        """The α of Eq. 1 for the stored eigenvalues, whose mean under `damping` is 1 a task."""
        return self.alpha or self.damping


def resolve(method: str, previous: Settings | None = None, **options: object) -> Settings:
    """Settings from `remember`'s arguments, of which those that are None were not given."""
    given = {key: value for key, value in options.items() if value is not None}
    if given.keys() >= {"alpha", "damping"}:
        raise InputError("give damping or alpha, not both")
    if previous:
        if method not in ("auto", previous.method):
            raise InputError(f"cannot add {method!r} to a previous {previous.method!r} memory")
        used, other = ("alpha", "damping") if previous.alpha else ("damping", "alpha")
        if other in given:
            raise InputError(f"cannot use {other}: the previous memory was summed for {used}")
        values = previous.model_dump()
    elif method == "auto":
        values = {"method": _AUTO_METHOD, "budget": _AUTO_BUDGET}
    else:
        values = {"method": method}
    with validating("memory settings"):
        settings = Settings.model_validate(values | given)
    for key, owner in (("rank", "lowrank"), ("omega", "neig")):
        if key in given and settings.method != owner:
            raise InputError(f"{key} is a setting of {owner}, not of {settings.method}")
    return settings
