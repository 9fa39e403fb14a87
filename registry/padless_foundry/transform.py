"""The config transform. Foundry runs it on every training config, so it must leave those that do not name us alone."""

from typing import Any

from padless.errors import PadlessError, notice
from padless.pairing import leaking_pair_error

_STOCK_MODELS = ("hf_causal_lm", "mpt_causal_lm", "hf_t5", "contrastive_lm", "finetune_embedding_model")


def transform(config: dict[str, Any]) -> dict[str, Any]:
    """Checks the loaders before anything loads, and tells them what Foundry does not."""
    if "padless_" not in repr([config.get(key) for key in ("model", "train_loader", "eval_loader", "eval_loaders")]):
        return config
    from padless.batches.collators import collator_factory
    from padless.batches.counters import token_counter
    from padless_foundry.run_config import LOADERS, key_of, loaders_of, parse, run_keys

    model = str((config.get("model") or {}).get("name"))
    for role, loader in loaders_of(config).items():
        where = key_of(role)
        if loader.get("name") not in LOADERS:
            if model == "padless_causal_lm" and (loader.get("dataset") or {}).get("packing_ratio") not in (None, 1):
                raise PadlessError(
                    f"`{where}` packs with a stock loader, whose examples attend to each other. Set its `name` to "
                    "`padless_finetuning`."
                )
            continue
        loader.update({**run_keys(config, role), **loader})
        parsed = parse(loader, where)
        collator_factory(parsed.keys.collator)
        token_counter(parsed.keys.token_counter)
        if (model == "hf_t5") != parsed.is_encoder_decoder and (model in _STOCK_MODELS or model.startswith("padless_")):
            raise PadlessError(
                f"`{where}` does not suit `{model}`. `hf_t5`, and no causal model, takes `padless_finetuning` with "
                "`collator: padded` and `decoder_only_format: false`."
            )
        if parsed.keys.collator == "padding_free" and model in _STOCK_MODELS:
            raise leaking_pair_error(f"`{model}`")
        if parsed.keys.drop_last and role != "train":
            notice(f"`{where}.drop_last` has no effect: evaluation scores every row.")
        if role == "train":
            config["callbacks"] = {"padless_run_support": {}, **(config.get("callbacks") or {})}
            if config.get("accumulate_train_batch_on_tokens") is False:
                notice("With `accumulate_train_batch_on_tokens: false`, the gradient depends on how a step is split.")
    return config
