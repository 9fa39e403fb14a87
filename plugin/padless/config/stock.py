"""Keys of Foundry's own loaders that padless does not take as they are."""

from padless.config.values import YamlMapping
from padless.util.errors import PadlessError, warn_once

NO_EFFECT = {"pad_to_longest", "allow_pad_trimming", "max_leftover_bins_to_keep", "auto_packing_replication"}

# Each key with its harmless value, and why any other is refused.
REFUSED: dict[str, tuple[object, str]] = {
    "allow_unsafe_types": (False, "padless never unpickles data. Write the shards without `pkl` columns."),
    "seq_parallel_replication": (1, "sequence parallelism is not supported, here or in Foundry."),
    "stream_name": ("stream", "the order is made from plain MDS indexes, which another stream class may not have."),
    "stream_config": ({}, "it configures another stream class, which is not supported."),
    "batch_size": (None, "the batch size comes from `global_train_batch_size` or `device_eval_batch_size`."),
    "dataset_name": (None, "name the data set with `hf_name`."),
    "mapping_fn": (None, "padless does the tokenising. Reshape rows with `preprocessing_fn`."),
    "tokenizer": (None, "the tokenizer comes from the top-level `tokenizer` key."),
}


def translate_stock_keys(dataset: YamlMapping, where: str) -> YamlMapping:
    """Return a copy of the `dataset` keys, with Foundry-only keys removed or put in padless's terms."""
    dataset = {key: value for key, value in dataset.items() if key not in NO_EFFECT}
    for key, (harmless, reason) in REFUSED.items():
        if dataset.pop(key, None) not in (None, harmless):
            raise PadlessError(f"Remove `{where}.{key}`: {reason}")
    if dataset.get("batching_method") == "device_per_stream":
        raise PadlessError(
            f"`{where}.batching_method: device_per_stream` makes the order depend on the number of ranks. "
            "Use `per_stream`, which also keeps each batch to one stream."
        )
    return _translate_packing_ratio(dataset, where)


def _translate_packing_ratio(dataset: YamlMapping, where: str) -> YamlMapping:
    ratio = dataset.pop("packing_ratio", None)
    if ratio in (None, 1):
        return dataset
    is_above_one = isinstance(ratio, int | float) and ratio > 1
    if ratio != "auto" and not is_above_one:
        raise PadlessError(f"`{where}.packing_ratio` cannot be {ratio!r}. Replace it with `packing: true`.")
    if dataset.get("packing") is False:
        raise PadlessError(f"`{where}` has both `packing_ratio` and `packing: false`. Remove one of the two.")
    warn_once(f"`packing_ratio: {ratio}` is read as `packing: true`, which fills every pack and needs no ratio.")
    return {**dataset, "packing": True}
