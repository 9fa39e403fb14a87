"""The keys of a loader, and of the sources that it mixes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from pydantic import Field

from padless.config.dataset import (
    LARGEST_WEIGHT,
    DatasetConfig,
    FinetuningConfig,
    GroupsConfig,
    OrderKeys,
    PreferenceConfig,
    StageKeys,
    TextConfig,
)
from padless.config.keys import Keys, as_dict
from padless.config.options import CollatorOptions
from padless.config.stock import translate_stock_keys
from padless.config.values import YamlMapping, YamlValue
from padless.util.errors import PadlessError, suggest, warn_once

KINDS: dict[str, type[DatasetConfig]] = {
    "finetuning": FinetuningConfig,
    "groups": GroupsConfig,
    "preference": PreferenceConfig,
    "text": TextConfig,
}


class LoaderKeys(Keys):
    """These keys stand directly under a loader. `parse_loader` checks those under its `dataset`."""

    dataset: YamlValue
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
    """An entry of `sources` has these keys, beside those of a `dataset`."""

    name: str = Field(min_length=1)
    weight: float | None = Field(None, gt=0, le=LARGEST_WEIGHT)
    repeat: float | None = Field(None, gt=0, le=1_000_000)


@dataclass(frozen=True)
class Source:
    """A source is one data set of a loader, with its share of the mixture."""

    keys: SourceKeys
    dataset: DatasetConfig


@dataclass(frozen=True)
class LoaderConfig:
    """This holds all of a loader's keys, checked. A loader without `sources` has one source, named `data`."""

    keys: LoaderKeys
    dataset: DatasetConfig
    sources: list[Source]
    stages: Sequence[StageKeys] = ()

    def with_holdout_by_all_fields(self) -> "LoaderConfig":
        """Return a copy in which each `holdout` that names no fields hashes whole rows."""

        def changed(keys: DatasetConfig) -> DatasetConfig:
            return keys.model_copy(update={"holdout_by": "all"}) if keys.holdout and not keys.holdout_by else keys

        sources = [replace(source, dataset=changed(source.dataset)) for source in self.sources]
        return replace(self, dataset=changed(self.dataset), sources=sources)

    @property
    def skip_steps(self) -> list[int]:
        """These steps, counted from 1, are not trained on. Evaluation skips none."""
        return [] if self.keys.evaluation else self.dataset.skip_steps

    @property
    def seed(self) -> int:
        """This seeds the order: `shuffle_seed` if it is given, or else the run's seed."""
        return self.keys.seed if self.dataset.shuffle_seed is None else self.dataset.shuffle_seed

    @property
    def drop_last(self) -> bool:
        """Say whether an epoch's last, smaller batch is left out. In evaluation it never is."""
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
        """This is the most tokens in a padded row. An encoder and a decoder each have `max_seq_len` to themselves."""
        return self.dataset.max_seq_len * (2 if self.collator.is_encoder_decoder else 1)

    @property
    def shares_prefixes(self) -> bool:
        """Say whether it pays to keep sequences with a common prefix together."""
        return bool(self.keys.share_prefixes) and not self.is_padded and isinstance(self.dataset, FinetuningConfig)


_WHOLE_LOADER_KEYS = {*OrderKeys.model_fields, "max_seq_len", "decoder_only_format", "mlm_probability"}


def parse_loader(kind: type[DatasetConfig], loader: object, where: str = "loader") -> LoaderConfig:
    """Check the keys of a loader, which stand under the key `where`. `kind` is the class of its `dataset` keys."""
    values = as_dict(loader, where)
    for key in values:
        if key in kind.model_fields:
            raise PadlessError(f"`{where}.{key}` belongs under `{where}.dataset`.")
    keys = LoaderKeys.parse(values, where)

    dataset_values = translate_stock_keys(as_dict(keys.dataset, f"{where}.dataset"), f"{where}.dataset")
    for key in dataset_values:
        if key in LoaderKeys.model_fields and key != "seed":
            raise PadlessError(f"`{where}.dataset.{key}` belongs one level up, under `{where}`.")
    dataset_values = with_listed_sources(dataset_values)
    dataset = kind.parse(dataset_values, f"{where}.dataset")
    sources = _parse_sources(kind, dataset_values, f"{where}.dataset.sources") if dataset.sources else []

    stages = []
    if keys.evaluation:
        dataset = dataset.for_evaluation()
        sources = [Source(source.keys, source.dataset.for_evaluation()) for source in sources]
        for key in dataset.given("stages", "skip_steps"):
            warn_once(f"`{key}` has no effect in evaluation.")
    else:
        stages = _parse_stages(dataset, sources, f"{where}.dataset.stages")
    if not sources:
        sources = [Source(SourceKeys.parse({"name": "data"}, where), dataset)]
    config = LoaderConfig(keys, dataset, sources, stages)
    _check_keys_together(config, where)
    return config


def _check_keys_together(config: LoaderConfig, where: str) -> None:
    """Refuse keys that contradict each other, and warn of those that others leave without effect."""
    keys, dataset = config.keys, config.dataset
    streams = dataset.stream_keys(f"{where}.dataset") if dataset.is_streamed else {}
    has_weighted_stream = any(stream.given("proportion", "repeat", "choose") for stream in streams.values())
    uses_seed = dataset.shuffle or dataset.epoch_size or has_weighted_stream or config.collator.mlm_probability
    if dataset.given("shuffle_seed") and not uses_seed:
        warn_once("`shuffle_seed` has no effect without `shuffle: true`.")
    if streams and all(stream.proportion == 0 for stream in streams.values()):
        raise PadlessError(f"In `{where}`: every stream's `proportion` is 0. Give one a share.")
    if dataset.keeps_groups_whole and keys.collator != "padding_free":
        raise PadlessError(f"In `{where}`: pairs and groups are trained on flat rows only. Remove `collator`.")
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


def with_listed_sources(dataset: Mapping[str, YamlValue]) -> YamlMapping:
    """Return a copy of the `dataset` keys in which `sources` is a list.

    Users may also write it as a mapping by name, in which a null takes a source out, as it does a stream.
    """
    if isinstance(dataset.get("streams"), Mapping):
        dataset = {**dataset, "streams": {name: keys for name, keys in dataset["streams"].items() if keys is not None}}
    sources = dataset.get("sources")
    if not isinstance(sources, Mapping):
        return dict(dataset)
    listed = []
    for name, values in sources.items():
        if values is not None:
            listed.append({"name": str(name), **as_dict(values, f"sources.{name}")})
    return {**dataset, "sources": listed}


def _parse_sources(kind: type[DatasetConfig], dataset: YamlMapping, where: str) -> list[Source]:
    defaults = {key: value for key, value in dataset.items() if key != "sources"}
    sources = [
        _parse_source(kind, values, defaults, f"{where}[{index}]") for index, values in enumerate(dataset["sources"])
    ]
    if len({source.keys.name for source in sources}) < len(sources):
        raise PadlessError(f"Two of `{where}` have the same `name`. Give each its own.")
    has_weight = [source.keys.weight is not None for source in sources]
    has_repeat = [source.keys.repeat is not None for source in sources]
    if any(has_weight) and (not all(has_weight) or any(has_repeat)):
        raise PadlessError(
            f"In `{where}`: a `weight` is a share of the whole, so give one to every source and `repeat` to none, "
            "or use `repeat` alone."
        )
    return sources


def _parse_source(kind: type[DatasetConfig], values: YamlMapping, defaults: YamlMapping, where: str) -> Source:
    """A source takes the keys of `dataset` as its `defaults`, and may override those that concern its own rows."""
    for key in values:
        if key in _WHOLE_LOADER_KEYS:
            raise PadlessError(f"`{where}.{key}` is the same for all sources. Move it up, under `dataset`.")
    keys = SourceKeys.parse({key: values.get(key) for key in SourceKeys.model_fields}, where)
    overrides = {key: value for key, value in values.items() if key not in SourceKeys.model_fields}
    dataset = kind.parse({**defaults, **overrides}, where)
    if dataset.is_streamed:
        raise PadlessError(f"`{where}` is streamed. Mix streams with `streams`, or give a local folder as `path`.")
    return Source(keys, dataset)


def _parse_stages(dataset: DatasetConfig, sources: list[Source], where: str) -> list[StageKeys]:
    if not dataset.stages:
        return []
    if not (sources or dataset.streams):
        raise PadlessError(f"`{where}` changes the weights of `sources` or `streams`. Name the data in one of them.")
    if dataset.streams and dataset.keeps_mix_fixed:
        raise PadlessError(f"`{where}` needs Streaming's default `batching_method` and `sampling_method`. Remove them.")
    names = dict.fromkeys(dataset.streams or [source.keys.name for source in sources])
    stages = [StageKeys.parse(values, f"{where}[{index}]") for index, values in enumerate(dataset.stages)]
    last_in_unit: dict[str, StageKeys] = {}
    for index, stage in enumerate(stages):
        _check_stage_weights(stage.weights, names, f"{where}[{index}].weights")
        earlier = last_in_unit.get(stage.time.unit)
        if earlier and earlier.time.amount >= stage.time.amount:
            raise PadlessError(f"In `{where}`, {stage.at} follows {earlier.at}. List the stages in order of time.")
        last_in_unit[stage.time.unit] = stage
    return stages


def _check_stage_weights(weights: Mapping[str, float], source_names: Collection[str], where: str) -> None:
    for name in weights:
        if name not in source_names:
            raise PadlessError(f"`{where}` names `{name}`, which is no source. {suggest(name, source_names)}")
    for name in source_names:
        if name not in weights:
            raise PadlessError(f"`{where}` lacks `{name}`. Give every source a weight: 0 pauses it.")
    if not any(weights.values()):
        raise PadlessError(f"`{where}` are all 0. Give a source a weight.")
