"""Refusals that have a status of their own. Any other `InputError` is a bad request."""

from orthokeep.errors import InputError


class ConflictError(InputError):
    """The request rests on a state that another browser, or another program, has changed."""


class GoneError(InputError):
    """The frame that it names is no longer kept."""
