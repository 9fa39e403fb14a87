"""The keys of `padless_generation_eval`."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field, field_validator

from padless.config.dataset import FinetuningConfig
from padless.config.keys import Keys, as_dict
from padless.config.stock import translate_stock_keys
from padless.util.errors import PadlessError
from padless.util.templates import Template

WHERE = "padless_generation_eval"

_ALWAYS_INHERITED = ("max_seq_len", "chat_template", "chat_template_kwargs", "chat_date", "decoder_only_format")
_ROW_SHAPE = ("prompt_template", "response_template", "truncate_field", "preprocessing_fn")


class ScoringKeys(Keys):
    answer_pattern: str | None = None
    group_by: str | None = None

    @field_validator("answer_pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"it is no regular expression: {error}") from None
        return pattern


class SetConfig(FinetuningConfig, ScoringKeys):
    name: str = Field("eval", pattern=r"^\w[\w.-]*$")
    reference_field: str | None = None


class EvaluationKeys(ScoringKeys):
    dataset: Any = None
    datasets: Any = None
    metrics: list[str] = Field(default_factory=lambda: ["token_f1", "exact_match"], min_length=1)
    max_new_tokens: int = Field(64, ge=1)
    batch_size: int = Field(8, ge=1)
    stop: list[str] = Field(default_factory=list)
    generation_kwargs: dict[str, Any] = Field(default_factory=dict)
    output_dir: str | Path = "predictions"
    interval: str | int = "1ep"
    eval_first: bool = False

    @field_validator("metrics", "stop", mode="before")
    @classmethod
    def _one_or_many(cls, value: Any) -> Any:
        return (
            [value]
            if isinstance(value, str)
            else [each for each in value if each != ""]
            if isinstance(value, list)
            else value
        )

    @property
    def generates(self) -> bool:
        return set(self.metrics) != {"loss"}


def parse_sets(keys: EvaluationKeys, training: Mapping[str, Any]) -> list[SetConfig]:
    """`training` holds the keys of the training data, from which a set takes what shapes a prompt."""
    if (keys.dataset is None) == (keys.datasets is None):
        raise PadlessError(f"`{WHERE}` needs either `dataset`, or `datasets` with a name for each.")
    if keys.dataset is not None:
        given = {"dataset": keys.dataset}
    elif isinstance(keys.datasets, list):
        given = {f"datasets[{index}]": each for index, each in enumerate(keys.datasets)}
    else:
        named = as_dict(keys.datasets, f"{WHERE}.datasets").items()
        given = {
            f"datasets.{name}": {"name": name, **as_dict(each, f"{WHERE}.datasets.{name}")} for name, each in named
        }
    sets = []
    for key, values in given.items():
        own = translate_stock_keys(as_dict(values, f"{WHERE}.{key}"), f"{WHERE}.{key}")
        shared = keys.model_dump(include=set(ScoringKeys.model_fields))
        sets.append(SetConfig.parse({**_inherited(own, training), **shared, **own}, f"{WHERE}.{key}").for_evaluation())
        if sets[-1].given("sources", "streams"):
            raise PadlessError(f"`{WHERE}.{key}` is one set. List several under `datasets`.")
    if not sets or len({each.name for each in sets}) < len(sets):
        raise PadlessError(f"Give each of `{WHERE}.datasets` its own `name`.")
    return sets


def _inherited(own: Mapping[str, Any], training: Mapping[str, Any]) -> dict[str, Any]:
    keys = [*_ALWAYS_INHERITED, "cache_dir"]
    if "prompt_template" not in own and "preprocessing_fn" not in own:
        keys += _ROW_SHAPE
    elif own.get("prompt_template") == training.get("prompt_template"):
        keys += ("response_template", "truncate_field")
    elif (
        own.get("reference_field")
        and len(Template(training.get("response_template") or "", "response_template").fields) == 1
    ):
        keys.append("response_template")
    return {key: training[key] for key in keys if key in training}
