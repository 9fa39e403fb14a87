"""The base of every group of keys."""

from collections.abc import Mapping
from typing import Any, TypeVar

from omegaconf import DictConfig, OmegaConf
from pydantic import BaseModel, ConfigDict, ValidationError

from padless.util.errors import PadlessError, suggest

K = TypeVar("K", bound="Keys")

_SECRETS = ("token", "use_auth_token", "storage_options")


def as_dict(values: Any, where: str) -> dict[str, Any]:
    if isinstance(values, DictConfig):
        values = OmegaConf.to_container(values, resolve=True)
    if not isinstance(values, Mapping):
        raise PadlessError(f"`{where}` must be a mapping of keys to values, not {values!r}.")
    return dict(values)


def _dotted(where: str, key: object) -> str:
    return f"{where}.{key}" if where else str(key)


class Keys(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    @classmethod
    def parse(cls: type[K], values: Any, where: str) -> K:
        """Check `values`, which stand under the key `where`. A null means the default."""
        values = as_dict(values, where)
        for key in values:
            if key not in cls.model_fields:
                raise PadlessError(f"`{_dotted(where, key)}` is not a known key. {suggest(key, cls.model_fields)}")
        try:
            return cls(**{key: value for key, value in values.items() if value is not None})
        except ValidationError as error:
            first = error.errors()[0]
            if not first["loc"]:
                raise PadlessError(f"In `{where}`: {first['ctx']['error']}") from None
            key = _dotted(where, first["loc"][0])
            if first["type"] == "missing":
                raise PadlessError(f"`{key}` is required.") from None
            raise PadlessError(f"`{key}` cannot be {first['input']!r}. {first['msg']}.") from None

    def given_values(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self.model_fields_set}

    def given(self, *keys: str) -> list[str]:
        """Those of `keys` that the user set."""
        return [key for key in keys if key in self.model_fields_set]


def plain(value: Any) -> Any:
    """A copy of some keys that holds no secret, and only what JSON can."""
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items() if key not in _SECRETS}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if value is None or isinstance(value, int | float):
        return value
    if callable(value):
        return f"{value.__module__}:{getattr(value, '__qualname__', type(value).__name__)}"
    return str(value)
