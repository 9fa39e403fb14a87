"""The base of every group of keys."""

from collections.abc import Mapping
from typing import TypeVar

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, ConfigDict, ValidationError

from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError, briefly, suggest
from padless.util.secrets import config_without_secrets

K = TypeVar("K", bound="Keys")
LARGEST_COUNT = 2**31 - 1  # Of a batch or a sequence. Products of two such counts fit numpy's integers.


def as_dict(values: object, where: str) -> YamlMapping:
    """Return a copy of the mapping that stands under the key `where`, and refuse anything else."""
    if isinstance(values, DictConfig):
        values = OmegaConf.to_container(values, resolve=True)
    if not isinstance(values, Mapping):
        raise PadlessError(f"`{where}` must be a mapping of keys to values, not {briefly(values)}.")
    return dict(values)


def check_count(subject: str, value: object) -> int:
    """Return a batch size or the like, or refuse what is no whole number in range. `subject` begins the error."""
    if type(value) is not int or not 1 <= value <= LARGEST_COUNT:
        raise PadlessError(f"{subject} must be a whole number from 1 to {LARGEST_COUNT:,}, not {briefly(value)}.")
    return value


def _dotted(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


class Keys(BaseModel):
    """A subclass lists the keys at one level of a YAML, with their types and defaults. Other keys are refused."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls: type[K], values: object, where: str) -> K:
        """Check `values`, which stand under the key `where`. A null means the default."""
        given = as_dict(values, where)
        for key in given:
            if key not in cls.model_fields:
                raise PadlessError(f"`{_dotted(where, key)}` is not a known key. {suggest(key, cls.model_fields)}")
        try:
            return cls(**{key: value for key, value in given.items() if value is not None})
        except ValidationError as error:
            raise PadlessError(_describe(error, where)) from None

    def given_values(self) -> YamlMapping:
        """Return the keys that the user set, with their values, in an order that is the same in every process."""
        return {key: getattr(self, key) for key in sorted(self.model_fields_set)}

    def given(self, *keys: str) -> list[str]:
        """Return those of `keys` that the user set."""
        return [key for key in keys if key in self.model_fields_set]


def _describe(error: ValidationError, where: str) -> str:
    """Word the first fault that pydantic found, with the key as the user wrote it."""
    fault = error.errors()[0]
    if not fault["loc"]:  # It concerns several keys together.
        return f"In `{where}`: {fault['ctx']['error']}"
    key = _dotted(where, fault["loc"][0])
    if fault["type"] == "missing":
        return f"`{key}` is required."
    return f"`{key}` cannot be {briefly(fault['input'])}. {fault['msg']}."


def plain(value: object) -> YamlValue:
    """Return a copy of some keys that holds no secret, and only what JSON can."""
    return config_without_secrets(_as_json(value))


def _as_json(value: object) -> YamlValue:
    if isinstance(value, Mapping):
        return {str(key): _as_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    return str(value)
