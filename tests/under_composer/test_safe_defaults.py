"""With no flag from the user, the gradient and the export are right, and another run's files are kept."""

import shutil
from pathlib import Path

import pytest
import torch
from composer import DataSpec, Trainer
from transformers import AutoTokenizer, GenerationConfig

import padless
from helpers import command, loader, make_number_tokenizer, pairs, run_config, save_tiny_llama, save_yaml, write_rows
from padless.__main__ import main
from runs import train_plain
from tiny_models import tiny_model

EXPORT = {"hf_checkpointer": {"save_folder": "out", "save_interval": "2ba"}}
OUTPUTS = {
    **EXPORT,
    "padless_generation_eval": {"dataset": {"path": "a.jsonl"}, "metrics": ["loss"], "output_dir": "out"},
    "padless_monitor": {"keep_losses": True, "save_folder": "out"},
}
TEMPLATE = (
    "{% for turn in messages %}{{ '3' if turn.role == 'user' else '4' }} {{ turn.content }} <|stop|> {% endfor %}"
    "{{ '4 ' if add_generation_prompt }}"
)
CHATS = [{"messages": [{"role": "user", "content": "7"}, {"role": "assistant", "content": "8"}]}] * 8


def trainer_for(spec, **keys):
    torch.manual_seed(0)
    model = padless.CausalLM(tiny_model("llama"))
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    return Trainer(model=model, train_dataloader=spec, optimizers=optimizer, progress_bar=False, **keys)


def test_the_gradient_is_the_same_for_any_microbatch_size(numbers):
    dataset, weights = {"path": write_rows("a.jsonl", pairs(8, 25)), "max_seq_len": 32}, []
    for size in (1, 8):
        trainer = trainer_for(loader(numbers, dataset, 8), device_train_microbatch_size=size)
        trainer.fit(duration="1ba")
        weights.append(torch.nn.utils.parameters_to_vector(trainer.state.model.parameters()))
    torch.testing.assert_close(*weights)


def test_an_eval_loader_that_drops_rows_is_refused(numbers):
    spec = loader(numbers, {"path": write_rows("a.jsonl", pairs(6))}, drop_last=True)
    with pytest.raises(padless.PadlessError, match="evaluation=True"):
        trainer_for(None).eval(spec)


def test_a_stage_that_would_never_begin_is_refused(numbers):
    sources = {name: {"path": write_rows(f"{name}.jsonl", pairs(8))} for name in "ab"}
    spec = loader(numbers, {"sources": sources, "stages": [{"at": "0.5dur", "weights": {"a": 0, "b": 1}}]})
    assert "input_ids" in next(iter(spec.dataloader))
    with pytest.raises(padless.PadlessError, match="would never begin"):
        list(spec.dataloader)
    wrapped = DataSpec((batch for _ in range(1) for batch in iter(spec.dataloader)), spec.split_batch)
    with pytest.raises(padless.PadlessError, match="would never begin"):
        trainer_for(wrapped, device_train_microbatch_size=4).fit(duration="1ba")


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", OUTPUTS)
def test_only_a_resume_or_a_run_that_is_told_to_replaces_files(tiny, name):
    dataset = {"path": write_rows("a.jsonl", pairs(16))}
    config = run_config(tiny, dataset, callbacks={name: OUTPUTS[name]}, save_interval="2ba")
    train_plain({**config, "save_folder": "first"})
    before = contents("out")
    other_folders = {key: "elsewhere" for key in ("save_folder", "output_dir") if key in OUTPUTS[name]}
    train_plain({**config, "save_folder": "other", "callbacks": {name: {**OUTPUTS[name], **other_folders}}})
    for keys in ({}, {"load_path": "other/ep0-ba2-rank0.pt"}):
        with pytest.raises(AssertionError, match=f"`{name}.overwrite: true`"):
            train_plain({**config, **keys})
    assert contents("out") == before

    assert len(train_plain({**config, "load_path": "first/ep0-ba2-rank0.pt"}, "resumed").losses) == 2
    assert len(train_plain({**config, "save_overwrite": True}, "told").losses) == 4
    told = {name: {**OUTPUTS[name], "overwrite": True}}
    assert len(train_plain({**config, "callbacks": told}, "told_alone").losses) == 4


def test_autoresume_starts_again_after_a_stop_before_the_first_checkpoint(tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(8))}
    config = run_config(tiny, dataset, callbacks=OUTPUTS, save_folder="saved", run_name="run", autoresume=True)
    train_plain(config)
    for checkpoint in Path("saved").glob("*.pt"):
        checkpoint.unlink()
    assert len(train_plain(config, "again").losses) == 2
    shutil.rmtree("saved")
    with pytest.raises(AssertionError, match="of another run"):
        train_plain(config)


def test_an_export_in_an_object_store_is_not_replaced(tiny, s3):
    callbacks = {"hf_checkpointer": {"save_folder": "s3://bucket/{run_name}", "save_interval": "1ep"}}
    config = run_config(tiny, {"path": write_rows("a.jsonl", pairs(4))}, callbacks=callbacks)
    for run_name in ("run", "ru"):
        train_plain({**config, "run_name": run_name})
    with pytest.raises(AssertionError, match="run/huggingface/ba1"):
        train_plain({**config, "run_name": "run"})


def model_without_a_template():
    tokenizer = make_number_tokenizer(additional_special_tokens=["<|stop|>", "<|im_start|>", "<|im_end|>"])
    return save_tiny_llama("base", tokenizer), tokenizer.convert_tokens_to_ids("<|stop|>")


@pytest.mark.parametrize("lazy", [False, True])
def test_an_export_has_the_template_and_the_stop_token_that_were_trained(lazy):
    model, stop = model_without_a_template()
    Path("chat.jinja").write_text(TEMPLATE)
    dataset = {"path": write_rows("a.jsonl", CHATS), "lazy": lazy}
    config = run_config(model, dataset, callbacks=EXPORT, save_overwrite=True)
    for template in (None, "chat.jinja"):
        config["train_loader"]["dataset"]["chat_template"] = template
        fed = train_plain(config, "named" if template else "fallback").steps[1][0]
        tokenizer = AutoTokenizer.from_pretrained("out/huggingface/ba2")
        assert tokenizer.encode(tokenizer.apply_chat_template(CHATS[0]["messages"], tokenize=False)) == fed
        assert fed[-1] in torch.tensor(GenerationConfig.from_pretrained("out/huggingface/ba2").eos_token_id)
    assert fed[-1] == stop


def test_an_export_gets_no_template_where_no_chat_was_trained(tiny):
    train_plain(run_config(tiny, {"path": write_rows("a.jsonl", pairs(8))}, callbacks=EXPORT))
    assert AutoTokenizer.from_pretrained("out/huggingface/ba2").chat_template is None
    assert GenerationConfig.from_pretrained("out/huggingface/ba2").eos_token_id == 2


def test_converting_a_checkpoint_is_refused_only_where_it_would_replace_an_export(tiny):
    dataset = {"path": write_rows("a.jsonl", pairs(8))}
    train_plain(run_config(tiny, dataset, callbacks=EXPORT))
    converting = run_config(tiny, dataset, callbacks=EXPORT, only_hf_checkpoint=True)
    assert command("train", save_yaml(converting), main=main)[0] == 0
    assert "of another run, such as out/huggingface/ba0" in command("train", "run.yaml", main=main)[2]
