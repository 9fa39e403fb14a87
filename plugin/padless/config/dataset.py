"""The keys under `dataset`."""

import codecs
import datetime
import re
from functools import cached_property
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import Field, PrivateAttr, field_validator, model_validator

from padless.config.keys import LARGEST_COUNT, Keys
from padless.config.options import Location, ReadOptions
from padless.config.times import Time, parse_time
from padless.config.values import YamlMapping, YamlValue
from padless.util.disk import default_cache
from padless.util.errors import warn_once
from padless.util.templates import Template

D = TypeVar("D", bound="DatasetConfig")

LARGEST_WEIGHT = 1e30  # Sums and products of weights stay finite.

_LAYOUT_COLUMNS = (
    *("prompt", "response", "completion", "instruction", "output", "query"),
    *("messages", "conversations", "contents", "chosen", "rejected", "completions"),
)


class LocationKeys(Keys):
    """These keys say where the data is. What is there decides the tokens; the address does not."""

    path: str | Path | list[str | Path] | None = None
    hf_name: str | None = None
    hf_kwargs: YamlMapping = Field(default_factory=dict)
    safe_load: bool = False
    split: str | None = None
    remote: str | None = None
    local: str | None = None
    streams: dict[str, YamlMapping] | None = None
    rows: Any = Field(None, exclude=True, repr=False)  # A list of dicts, or a `datasets.Dataset`. It is never copied.
    cache_dir: Path | None = None
    examples: Any = None  # A contributor's own `Dataset` object. `config` may not import that class.


class StreamingKeys(Keys):
    """These keys go to Streaming, and have no effect on data that is not streamed."""

    download_retry: int | None = Field(None, ge=1)
    download_timeout: float | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None
    epoch_size: int | str | None = None
    predownload: int | None = None
    cache_limit: int | str | None = None
    sampling_method: Literal["balanced", "fixed"] = "balanced"
    sampling_granularity: int = Field(1, ge=1, le=LARGEST_COUNT)
    partition_algo: Literal["relaxed", "orig"] = "relaxed"
    # Streaming's default is the number of nodes, which would tie the order to it.
    num_canonical_nodes: int = Field(1, ge=1)
    shuffle_algo: Literal["py1e", "py1br", "py1s", "py2s", "naive"] = "py1e"
    shuffle_block_size: int | None = Field(None, ge=1, le=10**13)
    batching_method: Literal["random", "stratified", "per_stream"] = "random"

    @property
    def keeps_mix_fixed(self) -> bool:
        """Say whether Streaming is asked for an order that cannot be carried on under other weights."""
        return self.batching_method != "random" or self.sampling_method == "fixed"


class StreamKeys(Keys):
    """These are the keys of one entry of `streams`."""

    remote: str | None = None
    local: str | None = None
    split: str | None = None
    proportion: float | None = Field(None, ge=0, le=LARGEST_WEIGHT)
    repeat: float | None = Field(None, ge=0)
    choose: int | None = Field(None, ge=0)
    download_retry: int | None = Field(None, ge=1)
    download_timeout: float | None = None
    validate_hash: str | None = None
    keep_zip: bool | None = None

    @model_validator(mode="after")
    def _has_a_location(self) -> "StreamKeys":
        if not (self.remote or self.local):
            raise ValueError("give `remote`, `local` or both.")
        if "[" in (self.split or ""):
            raise ValueError(f"`split: {self.split}` cannot slice a stream. Use `holdout`, or give a folder as `path`.")
        return self


class StageKeys(Keys):
    """These are the keys of one entry of `stages`: when it begins, and the sources' weights from then on."""

    at: str
    weights: dict[str, Annotated[float, Field(ge=0, le=LARGEST_WEIGHT)]]

    @cached_property
    def time(self) -> Time:
        return parse_time(self.at) or Time(0, "")

    @field_validator("at", mode="before")
    @classmethod
    def _has_a_unit(cls, at: object) -> str:
        amount, unit = parse_time(at) or Time(0, "")
        is_whole_count = unit in ("ba", "tok", "ep") and amount % 1 == 0
        is_part_of_run = unit == "dur" and amount <= 1
        if not (is_whole_count or is_part_of_run):
            raise ValueError("write whole batches, tokens or epochs, or a part of the run: 2000ba, 1e9tok, 2ep, 0.8dur")
        return str(at)

    @field_validator("weights", mode="before")
    @classmethod
    def _by_name(cls, weights: object) -> object:
        """YAML may read a source's name as a number. A null takes a weight out."""
        if not isinstance(weights, dict):
            return weights
        return {str(name): weight for name, weight in weights.items() if weight is not None}


class OrderKeys(Keys):
    """These keys decide the order and leave the tokens as they are."""

    shuffle: bool = False
    shuffle_seed: int | None = Field(None, ge=0)
    packing: bool = False
    group_by_prefix: bool = False
    lazy: bool = False
    replication: int = Field(1, ge=1, le=LARGEST_COUNT)
    sources: list[YamlMapping] | None = Field(None, min_length=1)
    on_change: Literal["error", "continue"] = "error"
    stages: list[YamlMapping] = Field(default_factory=list)
    skip_steps: list[Annotated[int, Field(ge=1, le=10**13, strict=True)]] = Field(default_factory=list)


class DatasetConfig(LocationKeys, StreamingKeys, OrderKeys):
    """Every kind of data takes these keys under `dataset`. A subclass adds those of one kind."""

    # Whether the sequences of an example must stay in one microbatch, and what `padless show` calls each of them.
    keeps_groups_whole: ClassVar[bool] = False
    sequence_names: ClassVar[tuple[str, ...]] = ()

    max_seq_len: int = Field(ge=3, le=LARGEST_COUNT)
    format: Literal["jsonl", "json", "csv", "tsv", "text", "parquet", "arrow", "tokens"] | None = None
    encoding: str = "utf-8"
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    token_encoding_type: Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"] = "int64"
    preprocessing_fn: YamlValue = None
    on_bad_row: Literal["error", "skip"] = "error"
    ignore_fields: list[str] = Field(default_factory=list)
    columns: list[str] = Field(default_factory=list)
    special_tokens: Literal["auto", "text", "tokens"] = "auto"
    holdout: float | None = Field(None, gt=0, lt=1)
    holdout_by: Annotated[list[str], Field(min_length=1)] | Literal["all"] | None = None
    _takes_held_out: bool = PrivateAttr(False)
    _is_for_evaluation: bool = PrivateAttr(False)

    @property
    def takes_held_out(self) -> bool:
        """Say whether this reads the rows that `holdout` sets aside, in the place of the others."""
        return self._takes_held_out

    def for_evaluation(self: D) -> D:
        """Return a copy that takes the rows that `holdout` sets aside, and no others."""
        config = self.model_copy()
        config._takes_held_out = self.holdout is not None
        config._is_for_evaluation = True
        return config

    @property
    def is_streamed(self) -> bool:
        return bool(self.remote or self.local or self.streams)

    def stream_keys(self, where: str = "dataset") -> dict[str, StreamKeys]:
        """Return the keys of each stream by name, with the data set's own keys as its defaults."""
        defaults = self.model_dump(include=set(StreamKeys.model_fields), exclude_none=True)
        streams = {}
        for name, values in (self.streams or {"data": {}}).items():
            given = {key: value for key, value in values.items() if value is not None}
            streams[name] = StreamKeys.parse({**defaults, **given}, f"{where}.streams.{name}")
        return streams

    @property
    def cache(self) -> Path:
        """This is the folder for stores, indexes and downloads."""
        return self.cache_dir.expanduser() if self.cache_dir else default_cache()

    @property
    def location(self) -> Location:
        """This holds what the readers of files need of these keys."""
        reading = ReadOptions(
            encoding=self.encoding,
            delimiter=self.delimiter,
            text_field=getattr(self, "text_field", "text"),
            is_one_document=getattr(self, "document", None) == "file",
            skips_bad_rows=self.on_bad_row == "skip",
            known_columns=self._known_columns(),
            may_read_any_column=bool(self.preprocessing_fn),
        )
        return Location(
            cache=self.cache,
            path=self.path,
            rows=self.rows,
            hf_name=self.hf_name,
            hf_kwargs=self.hf_kwargs,
            safe_load=self.safe_load,
            split=self.split,
            avoids_train_split=self._is_for_evaluation and not (self.split or self.holdout),
            format=self.format,
            dtype=getattr(self, "dtype", None),
            reading=reading,
        )

    def _known_columns(self) -> tuple[str, ...]:
        """Return the names of the columns that a layout or a template may read."""
        if isinstance(self, TextConfig):
            return (self.text_field,)
        columns = list(_LAYOUT_COLUMNS)
        for key in ("prompt_template", "response_template", "chosen_template", "rejected_template"):
            if template := getattr(self, key, None):
                columns += Template(template, key).fields
        return tuple(columns)

    def token_options(self) -> YamlMapping:
        """Return the options that can change the tokens.

        Defaults are left out, so that a new key changes no old store's name.
        """
        excluded = {
            *LocationKeys.model_fields,
            *StreamingKeys.model_fields,
            *OrderKeys.model_fields,
            "preprocessing_fn",
        }
        options = self.model_dump(mode="json", exclude=excluded, exclude_defaults=True)
        return {**options, "takes_held_out": True} if self.takes_held_out else options

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, name: str) -> str:
        try:
            return codecs.lookup(name).name
        except LookupError:
            raise ValueError("use a name that Python knows, such as utf-8, utf-16 or cp1252") from None

    @model_validator(mode="after")
    def _one_way_to_read(self) -> "DatasetConfig":
        locations = self.given("path", "hf_name", "streams", "sources", "rows", "examples")
        locations += self.given("remote", "local")[:1]
        if len(locations) != 1:
            fault = f"`{'` and `'.join(locations)}` exclude each other" if locations else "no data is named"
            raise ValueError(
                f"{fault}. Give one of `path`, `hf_name`, `remote` or `local`, `streams`, `sources` and `rows`."
            )
        if self.given("rows") and (self.lazy or self.split):
            raise ValueError("`rows` are read whole, as they are. Remove `lazy` and `split`.")
        if self.holdout_by and not (self.holdout or self.sources):
            raise ValueError("`holdout_by` needs `holdout`.")
        if self.hf_kwargs and not (self.hf_name or self.sources):
            raise ValueError("`hf_kwargs` needs `hf_name`.")
        if self.lazy and self.packing and not self.is_streamed:
            raise ValueError("`packing` needs lengths, which `lazy: true` does not learn ahead. Remove one of the two.")
        if self.lazy and self.sources:
            raise ValueError("`sources` are mixed by length, which `lazy: true` does not learn ahead. Remove `lazy`.")
        if self.group_by_prefix and (self.lazy or self.is_streamed):
            raise ValueError(
                "`group_by_prefix` needs prepared data: use `path`, `hf_name` or `sources`, without `lazy`."
            )
        if not self.is_streamed:
            for key in self.given(*StreamingKeys.model_fields):
                warn_once(f"`{key}` has no effect without `remote`, `local` or `streams`.")
        return self


class FinetuningConfig(DatasetConfig):
    """These are the `dataset` keys of `padless_finetuning`, whose rows are prompts with responses, or chats."""

    overlong: Literal["truncate", "drop", "drop_oldest_turns", "error"] = "truncate"
    weight_field: str | None = None
    truncate_field: str | None = None
    prompt_template: str | None = None
    response_template: str | None = None
    target_prompts: str = "none"
    target_responses: Literal["last", "all", "each"] = "last"
    chat_template: str | None = None
    chat_template_kwargs: YamlMapping = Field(default_factory=dict)
    chat_date: datetime.date = datetime.date(2024, 7, 26)
    decoder_only_format: bool = True
    eos_token_id: int | None = Field(None, ge=0, exclude=True)  # Only compared with the tokenizer's.

    @field_validator("target_prompts", "target_responses", mode="before")
    @classmethod
    def _any_case(cls, value: object) -> str:
        return str(value).lower()

    @model_validator(mode="after")
    def _targets_agree(self) -> "FinetuningConfig":
        if not re.fullmatch(r"none|all|length>=[1-9]\d*", self.target_prompts):
            raise ValueError(f"`target_prompts` is `none`, `all` or `length>=N`, not `{self.target_prompts}`.")
        if self.target_responses == "each" and self.target_prompts != "none":
            raise ValueError("`target_responses: each` needs `target_prompts: none`, since its replies share prompts.")
        if not self.decoder_only_format and (self.target_prompts, self.target_responses) != ("none", "last"):
            raise ValueError("`decoder_only_format: false` needs `target_prompts: none` and `target_responses: last`.")
        return self


class PreferenceConfig(FinetuningConfig):
    """These are the `dataset` keys of `padless_preference`, whose rows have a chosen and a rejected answer."""

    keeps_groups_whole: ClassVar[bool] = True
    sequence_names: ClassVar[tuple[str, ...]] = ("chosen", "rejected")

    overlong: Literal["truncate", "drop", "error"] = "truncate"
    chosen_template: str | None = None
    rejected_template: str | None = None
    target_prompts: Literal["none"] = "none"
    target_responses: Literal["last", "all"] = "all"
    decoder_only_format: Literal[True] = True

    @model_validator(mode="after")
    def _has_no_single_response(self) -> "PreferenceConfig":
        if self.response_template:
            raise ValueError("a pair has no `response_template`. Use `chosen_template` and `rejected_template`.")
        return self


class GroupsConfig(FinetuningConfig):
    """These are the `dataset` keys of `padless_groups`, whose rows have a prompt and a list of completions."""

    keeps_groups_whole: ClassVar[bool] = True

    overlong: Literal["truncate", "drop", "error"] = "truncate"
    target_prompts: Literal["none"] = "none"
    target_responses: Literal["last", "all"] = "all"
    decoder_only_format: Literal[True] = True

    @model_validator(mode="after")
    def _has_no_single_response(self) -> "GroupsConfig":
        if self.response_template:
            raise ValueError("a group has no `response_template`. Make its `completions` with `preprocessing_fn`.")
        return self


class TextConfig(DatasetConfig):
    """These are the `dataset` keys of `padless_text`, whose rows are documents."""

    overlong: Literal["split", "truncate", "drop", "error"] = "split"
    text_field: str = "text"
    document: Literal["line", "file"] = "line"
    dtype: Literal["uint8", "uint16", "uint32", "uint64", "int16", "int32", "int64"] | None = None
    eos_token_id: int | None = Field(None, ge=0)
    bos_token_id: int | None = Field(None, ge=0)
    override_eos_token_id_mismatch_error: bool = False
    override_bos_token_id_mismatch_error: bool = False
    mlm_probability: float | None = Field(None, gt=0, lt=1)

    @model_validator(mode="after")
    def _one_way_to_cut_documents(self) -> "TextConfig":
        if self.eos_token_id is not None and self.bos_token_id is not None:
            raise ValueError("documents are cut at `eos_token_id` or at `bos_token_id`. Give only one.")
        if self.lazy and self.document == "file":
            raise ValueError("`lazy: true` indexes lines, so it cannot serve `document: file`. Remove `lazy`.")
        return self
