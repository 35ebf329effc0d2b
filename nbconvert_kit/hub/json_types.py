"""Checks the types in a model's JSON, which may be damaged anywhere."""

from typing import Any

Json = Any
"""Whatever `json.loads` gives."""


def typed(value: Json, kind: type) -> Json:
    """`value`, which must be of just that type: True is no int. Raises ValueError."""
    if type(value) is not kind:
        raise ValueError(f"the JSON has a {type(value).__name__} where a {kind.__name__} belongs")
    return value
