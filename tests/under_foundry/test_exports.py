"""Foundry's own `hf_checkpointer`, in a YAML that names padless."""

import pytest
from transformers import AutoTokenizer, GenerationConfig

from helpers import make_number_tokenizer, run_config, save_tiny_llama, write_rows
from padless import PadlessError
from runs import train

TEMPLATE = (
    "{% for turn in messages %}{{ '3' if turn.role == 'user' else '4' }} {{ turn.content }} <|stop|> {% endfor %}"
    "{{ '4 ' if add_generation_prompt }}"
)
CHAT = {"messages": [{"role": "user", "content": "7"}, {"role": "assistant", "content": "8"}]}


@pytest.mark.parametrize("is_lora", [False, True])
def test_the_export_is_what_was_trained_and_a_second_run_leaves_it(is_lora):
    tokenizer = make_number_tokenizer(additional_special_tokens=["<|stop|>"])
    dataset = {"path": write_rows("a.jsonl", [CHAT] * 8), "chat_template": TEMPLATE}
    callbacks = {"hf_checkpointer": {"save_folder": "hf", "save_interval": "1ep"}}
    config = run_config(save_tiny_llama("base", tokenizer), dataset, callbacks=callbacks)
    if is_lora:
        config["model"]["peft_config"] = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "r": 4}
    train(config)
    assert AutoTokenizer.from_pretrained("hf/huggingface/ba2").chat_template == TEMPLATE
    stops = GenerationConfig.from_pretrained("hf/huggingface/ba2").eos_token_id
    assert tokenizer.convert_ids_to_tokens(stops) == ["</s>", "<|stop|>"]

    with pytest.raises(PadlessError, match=r"`hf_checkpointer\.overwrite: true`"):
        train(config, "refused")
    assert len(train({**config, "save_overwrite": True}, "told").losses) == 2
