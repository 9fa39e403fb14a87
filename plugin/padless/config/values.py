"""Names for the types of what a YAML holds before it is checked."""

from typing import Any, TypeAlias

# Whatever a user wrote for a key, in a YAML or in Python.
YamlValue: TypeAlias = Any
# A YAML's keys at one level, with their values.
YamlMapping: TypeAlias = dict[str, YamlValue]
