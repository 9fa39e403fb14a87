"""Any causal architecture of the installed transformers, tiny and random, and how it fares against the stock model.

`make models` runs this file in each environment, to rewrite padless's list of architectures and its page of the docs.
"""

import contextlib
import copy
import json
import logging
import multiprocessing
import re
import sys
import textwrap
import warnings

import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from helpers import ROOT
from padded_calls import ROWS, call_error, pad
from padless import FlatModel, PadlessError
from padless.model.padded.model_patch import patch_model
from tiny_models import RELATED, UNRELATED, example, flat_batch, loss_alone

LIST = ROOT / "plugin" / "padless" / "reports" / "architectures.json"
PAGE = ROOT / "docs" / "architectures.md"
# Windows and chunks are longer than the start-up check's sequences, and shorter than the longest of these.
EXAMPLES = [*RELATED, example(list(range(100, 160)), 2), *UNRELATED]
SIZES = {
    r"(decoder_|unpadded_)?vocab_size(_per_layer_input)?": 512,
    r"hidden_size|d_model|n_embd|emb_dim|word_embed_proj_dim|(input_|output_)?embedding_(size|dim)|lru_width": 32,
    r"attention_hidden_size|mamba_d_ssm": 64,
    r".*intermediate_size.*|.*ffn_(dim|hidden_size)|dff|dim_ff|d_inner|feed_forward_size": 24,
    r"(num_hidden|num|n|(num_)?(en|de)coder)_layers?": 4,
    r"((num_)?(swa_|(en|de)coder_)?(num_)?attention|num|n)_heads?|index(er)?_(n|num)_heads": 4,
    r"(swa_)?num_(key_value|kv)_heads|linear_num_key_heads|num_query_groups": 2,
    r"linear_num_(value_)?heads": 4,
    r"mamba_(n|num)_heads": 8,
    r"(swa_|global_|v_|linear_(key_|value_)?|mamba_|qk_nope_)?head_dim": 8,
    r"mamba_(d_head|headdim)|kv_channels|dim_head|d_head": 8,
    r"qk_rope_head_dim|index(er)?_head_dim|hidden_size_per_layer_input|.*_rank|hc_lowrank|.*(d_state|state_size)": 8,
    r"(num|n)_(local_|routed_)?experts|moe_num_experts|zero_expert_num|rotary_dim": 4,
    r"num_experts_per_tok(en)?|moe_(topk|k)|top_k_experts|sliding_window_pattern|full_attention_interval": 2,
    r"n_groups?|topk_group|mamba_n_groups|first_k_dense_replace|num_dense_layers": 1,
    r"num_kv_shared_layers|max_window_layers|num_nextn_predict_layers|num_mtp_layers": 0,
    r"sliding_window(_size)?|(keep_|attention_)?window_size|(mamba_)?chunk_size|index_topk|floor_scale|.*_n_floor": 16,
    r"attention_chunk_size": 20,
    r"ngram_vocab_size_base|encoder_hash_byte_group_vocab": 512,
}
OWN_SETTINGS = {
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2, "block_ff_dim": 24, "block_multiple_of": 8},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen2_moe": {"use_sliding_window": True, "sliding_window": 16, "max_window_layers": 4},
    "llama4_text": {"no_rope_layers": [1, 0, 1, 0], "attn_temperature_tuning": True, "num_experts_per_tok": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "jamba": {"use_mamba_kernels": False, "attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1]},
    "kimi_linear": {"layer_types": ["linear_attention", "full_attention"] * 2},
    **{name: {"is_decoder": True} for name in ("bert-generation", "ernie")},
    "mamba2": {"num_heads": 8},
    "phimoe": {"sliding_window": 16},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "nemotron": {"num_key_value_heads": 2},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"] * 2, "use_mem_eff_path": False},
    "zaya": {"num_experts_per_tok": 1},
    **{name: {"head_dim": 8} for name in ("mistral", "ministral", "hunyuan_v1_dense", "hunyuan_v1_moe")},
}


def tiny_settings(config):
    settings = {}
    for name, value in vars(config).items():
        if isinstance(value, transformers.PretrainedConfig):
            settings[name] = {"model_type": value.model_type, **tiny_settings(value)}
            is_vision = "vision" in name and hasattr(value, "image_size")
            settings[name].update({"image_size": 28, "patch_size": 14} if is_vision else {})
        elif name.endswith(("pad_token_id", "bos_token_id", "eos_token_id")) and value is not None:
            settings[name] = {"p": 0, "b": 1, "e": 2}[name[-12]]
        elif type(value) is float and ("drop" in name or "jitter" in name):
            settings[name] = 0.0
        elif type(value) is int and value > 0:
            settings.update([(name, size) for pattern, size in SIZES.items() if re.fullmatch(pattern, name)])
    if getattr(config, "use_sliding_window", None) is False:  # transformers 4.51 would still put it in the mask.
        settings["sliding_window"] = None
    rope = getattr(config, "rope_parameters", None) or {}
    if "original_max_position_embeddings" in rope:
        settings["rope_parameters"] = {**rope, "original_max_position_embeddings": 16}
    if hasattr(config, "qk_rope_head_dim"):  # Latent attention derives these.
        settings.update(num_key_value_heads=4)
        settings.pop("qk_head_dim", None)
    if isinstance(getattr(config, "initializer_range", None), float):
        settings["initializer_range"] = 0.1
    if getattr(config, "is_decoder", None) is False and config.model_type.endswith(("bert", "berta", "electra")):
        settings["is_decoder"] = True
    return {**settings, **OWN_SETTINGS.get(config.model_type, {})}


def build(architecture, **overrides):
    config = AutoConfig.for_model(architecture, **{**tiny_settings(AutoConfig.for_model(architecture)), **overrides})
    with torch.device("meta"):
        weights = sum(each.numel() for each in AutoModelForCausalLM.from_config(copy.deepcopy(config)).parameters())
    if weights > 3e7:
        raise ValueError(f"it still has {weights:,} weights")
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # Weights that the model leaves uninitialised are then NaN.
    try:
        model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").float().train()
    finally:
        torch.use_deterministic_algorithms(False)
    for weight in (each for each in model.parameters() if each.isnan().any()):
        torch.nn.init.normal_(weight, std=0.1)
    return model


def error_of(found, expected, model, reference):
    """The larger relative error, of the loss or of the gradient."""
    gradients = []
    for loss, own in ((found, model), (expected, reference)):
        own.zero_grad()
        loss.backward()
        parts = (torch.zeros_like(each) if each.grad is None else each.grad for each in own.parameters())
        gradients.append(torch.cat([each.flatten() for each in parts]))
    errors = torch.stack([abs(found - expected) / expected, (gradients[0] - gradients[1]).norm() / gradients[1].norm()])
    return errors.max().item()


def left_padded(examples):
    width = max(len(tokens) for tokens, _ in examples)
    rows = [([0] * (n := width - len(a)) + a, [-100] * n + b, [0] * n + [1] * len(a)) for a, b in examples]
    return dict(zip(("input_ids", "labels", "attention_mask"), map(torch.tensor, zip(*rows, strict=True)), strict=True))


def judge(architecture, **overrides):
    """`flat` (shared wholly), `partly`, `apart` (not shared), `refused`, `not built`, `WRONG` or `CRASH`; and why."""
    try:
        model = build(architecture, **overrides)
        reference = copy.deepcopy(model)
        expected = loss_alone(reference, EXAMPLES)
        if not error_of(loss_alone(model, EXAMPLES), expected, model, reference) < 1e-5:
            return "not built", "the stock model does not give one result twice"
        padded = reference(**left_padded(UNRELATED), use_cache=False).loss
    except Exception as error:
        return "not built", repr(error)
    try:
        wrapped = FlatModel(model)
        torch.testing.assert_close(wrapped(left_padded(UNRELATED)).loss, padded, atol=0, rtol=0, equal_nan=True)
        output = wrapped(batch := flat_batch(EXAMPLES))
        error = error_of(output.loss - (output.router_loss or 0), loss_alone(reference, EXAMPLES), model, reference)
        if hasattr(model.config, "output_router_logits"):
            error = max(error, router_error(model, reference))
    except PadlessError as refusal:
        return "refused", str(refusal).partition(": ")[2].partition(". Give")[0]
    except Exception as error:
        return "CRASH", repr(error)
    if not error < 1e-4:
        return "WRONG", f"{error:.1e}"
    if output.computed_tokens == batch["input_ids"].numel():
        return "apart", wrapped.layout_options().obstacle
    unfolded = wrapped.scorer.backbone.name_unfolded_mixer()
    return ("partly", unfolded) if unfolded else ("flat", "")


def router_error(model, reference):
    """The error that sharing makes in the router's loss and its gradient."""
    model.config.output_router_logits = reference.config.output_router_logits = True
    try:
        expected = FlatModel(reference, share_prefixes=False)(flat_batch(EXAMPLES)).router_loss
    except PadlessError:
        return 0
    if expected is None or not expected.requires_grad or not expected:
        return 0
    return error_of(FlatModel(model)(flat_batch(EXAMPLES)).router_loss, expected, model, reference)


def padded_batches():
    """Batches padded on the right, on the left, and on the left with holes and positions of the caller's."""
    rows = [*ROWS, list(range(100, 140))]
    right, left, holes = (pad(rows, side, has_labels=True) for side in ("right", "left", "left"))
    holes["attention_mask"][:, -6:-4] = 0
    holes["labels"][:, -6:-3] = -100
    numbered = left | {"position_ids": (left["attention_mask"].cumsum(1) - 1).clamp(min=0)}
    return [batch | {"use_cache": False} for batch in (right, left, numbered, holes)]


def judge_patch(architecture, **overrides):
    """How `padless.patch` runs a batch padded on the right: `flat`, `apart`, `padded`, or as `judge` says; and why."""
    model = build(architecture, **overrides)
    if hasattr(model.config, "output_router_logits"):
        model.config.output_router_logits = True
    stock, batches = copy.deepcopy(model), []
    for batch in padded_batches():
        with contextlib.suppress(Exception):  # Not every stock model takes each of them.
            batches += [batch] if call_error(model, stock, batch) < 1e-5 else []
    if not batches:
        return "not built", "the stock model takes no padded batch"
    try:
        patch, verdicts = patch_model(model), []
        for batch in batches:
            before = patch.counts
            error = call_error(model, stock, batch)
            if not error < 1e-4:
                return "WRONG", f"{error:.1e}, after {verdicts}"
            padded, fed, computed = (after - earlier for after, earlier in zip(patch.counts, before, strict=True))
            shared = "partly" if patch.layout_options().unfolds_paths else "flat"
            verdicts.append("padded" if computed == padded else shared if computed < fed else "apart")
    except PadlessError as refusal:
        return "refused", str(refusal).partition(": ")[2].partition(". Leave")[0]
    except Exception as error:
        return "CRASH", repr(error)
    return verdicts[0], " ".join(verdicts[1:])


def judge_both(architecture):
    verdict = judge(architecture)
    return verdict, (verdict if verdict[0] == "not built" else judge_patch(architecture))


def patch_paragraph(lists):
    """Names the architectures that `padless.patch` runs otherwise than flat rows do."""
    titles = {
        "flat": "shared wholly",
        "partly": "shared partly",
        "apart": "without padding, and not shared",
        "padded": "run padded",
        "refused": "refused",
        "not built": "not tried, since the stock model takes no padded batch",
    }
    sentences = ["**`padless.patch`** does the same, but for these."]
    for verdict, title in titles.items():
        names = [name for name in lists.get("patch", {}).get(verdict, ()) if name not in lists.get(verdict, ())]
        sentences += [f"{title.capitalize()}: {', '.join(names)}."] if names else []
    return " ".join(sentences)


def write_page(lists):
    titles = {
        "flat": "Prefixes shared wholly",
        "partly": "Shared partly, with the mixer that is given each sequence whole",
        "apart": "Flat rows without sharing, with the reason",
        "refused": "`collator: padded` only",
    }
    parts = [PAGE.read_text().partition("\n## ")[0]]
    for own in lists.values():
        parts.append(f"## transformers {own['version']}\n")
        for verdict, title in (*titles.items(), ("not built", "Not tried, since no tiny one could be built")):
            names = [f"{name} ({own['why'][name]})" if name in own["why"] else name for name in own[verdict]]
            text = f"**{title}** ({len(names)}): {', '.join(names) or 'none'}."
            parts.append(textwrap.fill(text, 120, break_on_hyphens=False) + "\n")
        parts.append(textwrap.fill(patch_paragraph(own), 120) + "\n")
    PAGE.write_text("\n".join(parts))


def main(names):
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    every = names or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
    found = {verdict: [] for verdict in ("flat", "partly", "apart", "refused", "not built", "WRONG", "CRASH")}
    whys = {}
    patched = {verdict: [] for verdict in (*found, "padded")}
    print(f"{'':28}{'flat rows':10}{'patch':10}")
    with multiprocessing.get_context("fork").Pool(2) as pool:
        for name, verdicts in zip(every, pool.imap(judge_both, every), strict=True):
            (verdict, why), (patch_verdict, patch_why) = verdicts
            reasons = "; ".join(dict.fromkeys(reason[:120] for reason in (why, patch_why) if reason))
            print(f"{name:28}{verdict:10}{patch_verdict:10}{reasons}", flush=True)
            found[verdict].append(name)
            whys |= {name: why} if verdict in ("partly", "apart") else {}
            patched[patch_verdict].append(name)
    for title, lists in (("flat rows", found), ("patch", patched)):
        print(f"{title}:", ", ".join(f"{len(own)} {verdict}" for verdict, own in lists.items()))
    if [name for lists in (found, patched) for fault in ("WRONG", "CRASH") for name in lists.pop(fault)]:
        sys.exit(1)
    if not names:
        lists = json.loads(LIST.read_text()) | {
            transformers.__version__[0]: {"version": transformers.__version__, **found, "why": whys, "patch": patched}
        }
        LIST.write_text(json.dumps(dict(sorted(lists.items())), indent=1) + "\n")
        write_page(dict(sorted(lists.items())))


if __name__ == "__main__":
    main(sys.argv[1:])
