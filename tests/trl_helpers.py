"""Each of TRL's trainers, with a tiny model and rows that have something to share."""

import zlib

import trl
from peft import LoraConfig

from trainer_helpers import ARGUMENTS, VOCABULARY, small_model, text_rows, tokenizer

ONLINE = {"max_completion_length": 6}


def _build(name, model, rows, arguments, **options):
    config = getattr(trl, f"{name}Config")(**ARGUMENTS | arguments)
    kind = options.pop("kind", None) or getattr(trl, f"{name}Trainer")
    return kind(
        model=model or small_model(),
        args=config,
        train_dataset=rows,
        eval_dataset=rows.select(range(4)),
        processing_class=tokenizer(),
        **options,
    )


def lora(**options):
    return LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, **options)


def sft(model=None, options=None, **arguments):
    return _build("SFT", model, text_rows("prompt", "completion"), arguments, **options or {})


def dpo(model=None, options=None, **arguments):
    options = {"ref_model": small_model(initializer_range=0.19)} if options is None else options
    return _build("DPO", model, text_rows("prompt", "chosen", "rejected"), arguments, **options)


def kto(**arguments):
    rows = text_rows("prompt", "completion").add_column("label", [True, False] * 8)
    return _build("KTO", None, rows, arguments, ref_model=small_model(initializer_range=0.19))


def classifier():
    from transformers import AutoModelForSequenceClassification

    config = small_model(num_labels=1, pad_token_id=2).config
    return AutoModelForSequenceClassification.from_config(config)


def reward(**arguments):
    return _build("Reward", classifier(), text_rows("prompt", "chosen", "rejected"), arguments)


def sum_of_tokens(completion_ids, **columns):
    return [float(sum(tokens) % 7) for tokens in completion_ids]


def rollouts(prompts, trainer):
    """Completions of 1 to 6 tokens, which depend on nothing but the prompt and the place in the batch."""
    prompt_ids = trainer.processing_class(prompts)["input_ids"]
    seeds = [zlib.crc32(f"{prompt} {index}".encode()) for index, prompt in enumerate(prompts)]
    completions = [[3 + (seed >> shift) % (VOCABULARY - 3) for shift in range(1 + seed % 6)] for seed in seeds]
    return {"prompt_ids": prompt_ids, "completion_ids": completions, "logprobs": None}


def grpo(model=None, options=None, prompts=16, **arguments):
    options = {"reward_funcs": sum_of_tokens, "rollout_func": rollouts, **(options or {})}
    rows = text_rows("prompt", count=prompts, common=0)
    return _build("GRPO", model, rows, ONLINE | {"num_generations": 4} | arguments, **options)


def rloo(model=None, **arguments):
    arguments = ONLINE | {"num_generations": 4, "beta": 0.0} | arguments
    return _build("RLOO", model, text_rows("prompt", common=0), arguments, reward_funcs=sum_of_tokens)


def distillation(**arguments):
    rows = text_rows("prompt", count=2, common=0).select([0, 1] * 8)
    return _build("Distillation", None, rows, ONLINE | arguments, teacher_model=small_model("qwen3"))
