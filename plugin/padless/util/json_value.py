"""The type of values whose shape is known only as the program runs."""

from typing import Any, TypeAlias

# What parsing JSON gives, or what a field of a user's row holds.
JsonValue: TypeAlias = Any
