"""The commands of padless-core. These need no host."""

import json
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from transformers.utils import cached_file

import helpers
from helpers import SMOLLM2, pairs, read_rows, run_config, save_yaml, write_rows
from padless.__main__ import main
from padless.cli.model import load_model
from padless.cli.tokenizer import load_tokenizer
from padless.config.model import parse_model


def ask(*arguments):
    return helpers.ask(*arguments, main=main)


@pytest.mark.quick
def test_every_command_answers(tiny):
    evaluation = {"dataset": {"path": "a.jsonl"}, "metrics": ["loss", "token_f1"], "max_new_tokens": 3}
    dataset = {"path": write_rows("a.jsonl", pairs(9))}
    path = save_yaml(run_config(tiny, dataset, callbacks={"padless_generation_eval": evaluation}))
    assert ask("prepare", path)["stores"][0]["examples"] == 9
    assert [ask("plan", path)[key] for key in ("steps", "warnings")] == [3, []]
    assert [each["row"] for each in ask("show", path, "--step", 2)] == [5, 6, 7, 8]
    assert ask("find", path, "--row", 9)[0]["step"] == 3
    scores = ask("evaluate", path, "--checkpoint", tiny)["eval"]
    assert len(read_rows(scores["predictions"])) == 9
    assert ask("score", scores["predictions"])["loss"] == scores["loss"] > 5


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "cause"), [("bloom", "`bloom` will be refused"), ("llama9", "cannot load `llama9`"), ("qwen3", None)]
)
def test_plan_refuses_an_architecture_from_its_config_alone(tiny, kind, cause):
    Path("model").mkdir()
    Path("model/config.json").write_text(json.dumps({"model_type": kind}))
    path = save_yaml(run_config(tiny, {"path": write_rows("a.jsonl", pairs(4))}))
    status, _, errors = helpers.command("plan", path, "model.pretrained_model_name_or_path=model", main=main)
    assert (status, (cause or "") in errors) == (1 if cause else 0, True)


@pytest.mark.parametrize("name", [SMOLLM2, "openai-community/gpt2", "google-t5/t5-small"])
def test_a_tokenizer_gives_the_tokens_of_its_file(name):
    saved, tokenizer = tokenizers.Tokenizer.from_file(cached_file(name, "tokenizer.json")), load_tokenizer(name, {})
    for text in ("Steps:\n\n1. Go  2", " naïve  12345\tcafé"):
        assert tokenizer(text)["input_ids"] == saved.encode(text).ids
    assert tokenizer.eos_token is not None


def test_a_data_set_that_foundry_reshapes_unasked_is_refused(tiny):
    status, _, errors = helpers.command("plan", save_yaml(run_config(tiny, {"hf_name": "tatsu-lab/alpaca"})), main=main)
    assert (status, "`preprocessing_fn`" in errors) == (1, True)


def test_overrides_reach_the_model_and_a_model_without_weights_takes_no_memory(tiny):
    overrides = {"num_hidden_layers": 1, "rope_theta": 500.0, "tie_word_embeddings": True}
    keys = {"name": "padless_causal_lm", "pretrained_model_name_or_path": tiny, "config_overrides": overrides}
    model = load_model(parse_model(keys), has_weights=False)
    assert (len(model.model.layers), {each.device.type for each in model.parameters()}) == (1, {"meta"})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    torch.testing.assert_close(model.model.rotary_emb.inv_freq, 500.0 ** -(torch.arange(4) / 4))
    assert isinstance(model, transformers.LlamaForCausalLM)
