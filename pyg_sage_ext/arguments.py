"""Checks of arguments, with one wording for each kind of error."""

from collections.abc import Collection
from typing import Any


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    """Raise unless `value`, the argument `name`, is one of `choices`."""
    if value not in choices:
        raise ValueError(f"`{name}` must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_positive(**arguments: float | None) -> None:
    """Raise unless each of `arguments` is positive or `None`."""
    for name, value in arguments.items():
        if value is not None and not value > 0:
            raise ValueError(f"`{name}` must be positive, got {value}")


def check_rates(**arguments: float) -> None:
    """Raise unless each of `arguments` is a dropout rate."""
    for name, rate in arguments.items():
        if not 0 <= rate < 1:
            raise ValueError(f"`{name}` must be in [0, 1), got {rate}")
