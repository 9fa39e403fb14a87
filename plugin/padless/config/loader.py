"""The keys of a loader, and of the sources that it mixes."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import Field

from padless.config.dataset import DatasetConfig, FinetuningConfig, OrderKeys, PreferenceConfig, StageKeys, TextConfig
from padless.config.keys import Keys, as_dict
from padless.config.options import CollatorOptions
from padless.config.stock import translate_stock_keys
from padless.util.errors import PadlessError, suggest, warn_once

KINDS: dict[str, type[DatasetConfig]] = {
    "finetuning": FinetuningConfig,
    "preference": PreferenceConfig,
    "text": TextConfig,
}


class LoaderKeys(Keys):
    dataset: Any
    collator: str = "padding_free"
    token_counter: str = "non_padding"
    drop_last: bool = False
    num_workers: int = Field(0, ge=0)
    pin_memory: bool = True
    prefetch_factor: int = Field(2, ge=1)
    persistent_workers: bool = True
    timeout: float = Field(0, ge=0)
    label: str | None = None  # Foundry leaves it in when there is one eval loader.
    # Foundry tells a builder none of these, so the config transform copies them in.
    seed: int = Field(17, ge=0)
    evaluation: bool = False
    share_prefixes: bool | Literal["always"] = True


class SourceKeys(Keys):
    name: str = Field(min_length=1)
    weight: float | None = Field(None, gt=0)
    repeat: float | None = Field(None, gt=0)


@dataclass(frozen=True)
class Source:
    keys: SourceKeys
    dataset: DatasetConfig


@dataclass(frozen=True)
class LoaderConfig:
    keys: LoaderKeys
    dataset: DatasetConfig
    sources: list[Source]
    stages: Sequence[StageKeys] = ()

    @property
    def skip_steps(self) -> list[int]:
        return [] if self.keys.evaluation else self.dataset.skip_steps

    @property
    def seed(self) -> int:
        return self.keys.seed if self.dataset.shuffle_seed is None else self.dataset.shuffle_seed

    @property
    def drop_last(self) -> bool:
        return self.keys.drop_last and not self.keys.evaluation

    @property
    def collator(self) -> CollatorOptions:
        return CollatorOptions(
            name=self.keys.collator,
            is_encoder_decoder=not getattr(self.dataset, "decoder_only_format", True),
            mlm_probability=getattr(self.dataset, "mlm_probability", None),
            seed=self.seed,
        )

    @property
    def is_padded(self) -> bool:
        return self.keys.collator == "padded"

    @property
    def padded_row_tokens(self) -> int:
        """An encoder and a decoder each have `max_seq_len` to themselves."""
        return self.dataset.max_seq_len * (2 if self.collator.is_encoder_decoder else 1)

    @property
    def shares_prefixes(self) -> bool:
        """Whether it pays to keep sequences with a common prefix together."""
        return bool(self.keys.share_prefixes) and not self.is_padded and isinstance(self.dataset, FinetuningConfig)


_WHOLE_LOADER_KEYS = {*OrderKeys.model_fields, "max_seq_len", "decoder_only_format", "mlm_probability"}


def parse_loader(kind: type[DatasetConfig], values: Any, where: str = "loader") -> LoaderConfig:
    values = as_dict(values, where)
    for key in values.keys() & kind.model_fields.keys():
        raise PadlessError(f"`{where}.{key}` belongs under `{where}.dataset`.")
    keys = LoaderKeys.parse(values, where)
    dataset_values = translate_stock_keys(as_dict(keys.dataset, f"{where}.dataset"), f"{where}.dataset")
    for key in dataset_values.keys() & LoaderKeys.model_fields.keys() - {"seed"}:
        raise PadlessError(f"`{where}.dataset.{key}` belongs one level up, under `{where}`.")
    dataset_values = with_listed_sources(dataset_values)
    dataset = kind.parse(dataset_values, f"{where}.dataset")
    sources = _parse_sources(kind, dataset_values, f"{where}.dataset.sources") if dataset.sources else []
    if keys.evaluation:
        dataset, sources = (
            dataset.for_evaluation(),
            [Source(each.keys, each.dataset.for_evaluation()) for each in sources],
        )
        for key in dataset.given("stages", "skip_steps"):
            warn_once(f"`{key}` has no effect in evaluation.")
    stages = [] if keys.evaluation else _parse_stages(dataset, sources, f"{where}.dataset.stages")
    only_source = Source(SourceKeys.parse({"name": "data"}, where), dataset)
    config = LoaderConfig(keys, dataset, sources or [only_source], stages)

    streams = dataset.stream_keys(f"{where}.dataset") if dataset.is_streamed else {}
    samples_streams = dataset.epoch_size or any(
        each.given("proportion", "repeat", "choose") for each in streams.values()
    )
    if dataset.given("shuffle_seed") and not (dataset.shuffle or samples_streams or config.collator.mlm_probability):
        warn_once("`shuffle_seed` has no effect without `shuffle: true`.")
    if dataset.keeps_groups_whole and keys.collator != "padding_free":
        raise PadlessError(f"In `{where}`: pairs are trained on flat rows only. Remove `collator`.")
    if config.is_padded and dataset.packing:
        raise PadlessError(
            f"In `{where}`: `collator: padded` cannot serve `packing: true`, since packed examples would attend to "
            "each other. Use `collator: padding_free`, or turn packing off."
        )
    if keys.collator == "padding_free" and not config.collator.is_causal:
        key = "decoder_only_format: false" if config.collator.is_encoder_decoder else "mlm_probability"
        raise PadlessError(f"In `{where}`: `{key}` needs `collator: padded`. Only causal models read a flat row.")
    if keys.evaluation and any(source.keys.weight or source.keys.repeat for source in config.sources):
        raise PadlessError(f"In `{where}`: evaluation scores each row once, so remove `weight` and `repeat`.")
    if keys.evaluation and any(stream.given("proportion", "repeat") for stream in streams.values()):
        warn_once("Evaluation scores no row twice, so a stream's `proportion` or `repeat` can only leave rows out.")
    return config


def with_listed_sources(dataset: Mapping[str, Any]) -> dict[str, Any]:
    """`sources` may be a mapping by name, in which a null takes a source out."""
    if not isinstance(sources := dataset.get("sources"), Mapping):
        return dict(dataset)
    named = ((name, as_dict(keys, f"sources.{name}")) for name, keys in sources.items() if keys is not None)
    return {**dataset, "sources": [{"name": str(name), **keys} for name, keys in named]}


def _parse_sources(kind: type[DatasetConfig], dataset: dict[str, Any], where: str) -> list[Source]:
    """A source takes the keys of `dataset`, and may override those that concern its own rows."""
    common = {key: value for key, value in dataset.items() if key != "sources"}
    sources = []
    for index, values in enumerate(dataset["sources"]):
        here = f"{where}[{index}]"
        for key in values.keys() & _WHOLE_LOADER_KEYS:
            raise PadlessError(f"`{here}.{key}` is the same for all sources. Move it up, under `dataset`.")
        own = {key: value for key, value in values.items() if key not in SourceKeys.model_fields}
        keys = SourceKeys.parse({key: values.get(key) for key in SourceKeys.model_fields}, here)
        source = Source(keys, kind.parse({**common, **own}, here))
        if source.dataset.is_streamed:
            raise PadlessError(f"`{here}` is streamed. Mix streams with `streams`, or give a local folder as `path`.")
        sources.append(source)
    if len({source.keys.name for source in sources}) < len(sources):
        raise PadlessError(f"Two of `{where}` have the same `name`. Give each its own.")
    mix = [source.keys for source in sources]
    if any(keys.weight for keys in mix) and not all(keys.weight and not keys.repeat for keys in mix):
        raise PadlessError(
            f"In `{where}`: a `weight` is a share of the whole, so give one to every source and `repeat` to none, "
            "or use `repeat` alone."
        )
    return sources


def _parse_stages(dataset: DatasetConfig, sources: list[Source], where: str) -> list[StageKeys]:
    if dataset.stages and not sources:
        raise PadlessError(f"`{where}` changes the weights of `sources`, and there are none. Name the data there.")
    names = [source.keys.name for source in sources]
    stages = [StageKeys.parse(values, f"{where}[{index}]") for index, values in enumerate(dataset.stages)]
    for index, stage in enumerate(stages):
        here = f"`{where}[{index}].weights`"
        for name in stage.weights.keys() - names:
            raise PadlessError(f"{here} names `{name}`, which is no source. {suggest(name, names)}")
        for name in (each for each in names if each not in stage.weights):
            raise PadlessError(f"{here} lacks `{name}`. Give every source a weight: 0 pauses it.")
        if not any(stage.weights.values()):
            raise PadlessError(f"{here} are all 0. Give a source a weight.")
    for earlier, later in itertools.combinations(stages, 2):
        if earlier.time.unit == later.time.unit and earlier.time.amount >= later.time.amount:
            raise PadlessError(f"In `{where}`, {later.at} follows {earlier.at}. List the stages in order of time.")
    return stages
