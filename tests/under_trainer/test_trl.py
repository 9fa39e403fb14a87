"""`padless.patch` on TRL's trainers, each against its stock twin."""

import re

import pytest
import torch
import trl
from transformers import AutoModelForSequenceClassification, BertConfig

import padless
from helpers import sweep
from padless.model.padded.model_patch import patch_of
from trainer_helpers import VOCABULARY, assert_same_update, run, small_model, tokenizer, twins
from trl_helpers import classifier, distillation, dpo, grpo, kto, lora, reward, rloo, rollouts, sft, sum_of_tokens

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2}
SCATTERED = "stay in the microbatches"


def sft_with_lora(**options):
    model = small_model()  # This seeds the adapter too.
    return sft(model, {"peft_config": lora(**options)})


# Each trainer, with what it logs beside the loss. TRL checkpoints activations by default.
TRAINERS = {
    "sft": (lambda: sft(**EVALUATED), ["entropy", "mean_token_accuracy", "num_tokens", "eval_loss", "eval_entropy"]),
    "sft with lora": (sft_with_lora, ["entropy"]),
    "sft without padding": (lambda: sft(padding_free=True, max_length=None), ["entropy"]),
    "sft packed": (lambda: sft(packing=True, max_length=64, per_device_train_batch_size=2), ["entropy"]),
    "sft with a router loss": (lambda: sft(small_model("mixtral"), router_aux_loss_coef=0.5), ["aux_loss"]),
    "dpo": (lambda: dpo(**EVALUATED), ["rewards/margins", "logits/chosen", "logps/rejected", "entropy", "eval_loss"]),
    "dpo with lora": (lambda: dpo(small_model(), {"peft_config": lora()}), ["rewards/margins"]),
    "dpo with a synced reference": (lambda: dpo(sync_ref_model=True, ref_model_sync_steps=1), ["rewards/margins"]),
    "dpo precomputed": (lambda: dpo(precompute_ref_log_probs=True), ["rewards/margins"]),
    "kto": (lambda: kto(**EVALUATED), ["kl", "rewards/margins", "eval_loss"]),
    "reward": (lambda: reward(**EVALUATED), ["margin", "eval_loss"]),
    "grpo": (lambda: grpo(options={"rollout_func": None}, **EVALUATED), ["reward", "eval_loss"]),
    "rloo": (lambda: rloo(**EVALUATED), ["reward", "eval_loss"]),
    "distillation": (lambda: distillation(**EVALUATED), ["eval_loss"]),
}
VARIANTS = ["dpo with a synced reference", "dpo precomputed", "sft with a router loss"]


@pytest.mark.parametrize("name", sweep(TRAINERS, always=TRAINERS.keys() - VARIANTS))
def test_the_update_is_the_same_with_fewer_tokens(name, caplog):
    build, metrics = TRAINERS[name]
    patched = twins(build, metrics=["loss", *metrics])
    assert 0 < patched.computed < 0.85 * patched.fed
    assert "runs padded" not in caplog.text


@pytest.mark.parametrize("build", [grpo, rloo, distillation])
def test_each_prompt_is_computed_once_a_step(build):
    trainer, prompt_counts = padless.patch(build()), []
    if build is distillation:  # It draws one completion a row, so these rows repeat two prompts in one step.
        trainer.train_dataset = trainer.train_dataset.select(range(8))

    def count_prompts(module, args, kwargs):
        if torch.is_grad_enabled():  # These columns are within every prompt.
            prompt_counts.append(len(kwargs["input_ids"][:, 6:10].unique(dim=0)))

    trainer.model.base_model.register_forward_pre_hook(count_prompts, with_kwargs=True)
    trainer.train()
    assert prompt_counts == [1] * 4


LOSS_TYPES = ["grpo", "dr_grpo", "sapo", "cispo", "vespo", "luspo"]


@pytest.mark.parametrize("loss_type", sweep(LOSS_TYPES, always=["grpo", "dr_grpo"]))
def test_losses_by_row_are_regrouped(loss_type, caplog):
    patched = twins(lambda: grpo(loss_type=loss_type, num_iterations=2))
    assert patched.fed > 2.2 * patched.computed
    assert SCATTERED not in caplog.text


@pytest.mark.parametrize(
    "arguments",
    [
        {"steps_per_generation": 4, "max_steps": 3},
        {"steps_per_generation": 2, "gradient_accumulation_steps": 6, "num_iterations": 2},
        # An epoch has 4 microbatches, so its second step is short, and TRL's count no longer tells the steps apart.
        {"steps_per_generation": 4, "gradient_accumulation_steps": 3, "prompts": 4, "max_steps": 5},
    ],
)
def test_rows_stay_in_their_optimizer_step(arguments):
    patched = twins(lambda: grpo(**arguments))
    assert patched.computed < patched.fed


def test_what_each_token_carries_moves_with_its_row():
    def with_tool_output(prompts, trainer):
        output = rollouts(prompts, trainer)
        return {**output, "env_mask": [[token % 2 for token in tokens] for tokens in output["completion_ids"]]}

    def build():
        options = {"rollout_func": with_tool_output, "peft_config": lora()}
        return grpo(small_model("gpt2"), options, beta=0.3, num_iterations=2, pad_to_multiple_of=2)

    patched = twins(build)
    assert patched.fed > 2 * patched.computed


class OwnLoss(trl.GRPOTrainer):
    def _compute_loss(self, model, inputs):
        return super()._compute_loss(model, inputs) / inputs["completion_mask"].sum()


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: grpo(loss_type="bnpo"), "bnpo"),
        (lambda: grpo(top_entropy_quantile=0.5), "top_entropy_quantile"),
        (lambda: grpo(entropy_coef=0.1), "entropy_coef"),
        (lambda: grpo(small_model("mixtral"), router_aux_loss_coef=0.5), "router_aux_loss_coef"),
        (lambda: grpo(options={"kind": OwnLoss}), "OwnLoss has a loss of its own"),
    ],
)
def test_rows_stay_where_regrouping_would_change_the_result(build, cause, caplog):
    twins(build)
    assert re.search(rf"{SCATTERED}.*{cause}.*would save \d+%", caplog.text)


def test_the_reference_and_a_causal_reward_model_are_patched_and_an_encoder_is_not(tmp_path):
    small_model().save_pretrained(tmp_path / "model")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}

    def build():
        causal = classifier().eval()
        encoder = AutoModelForSequenceClassification.from_config(
            BertConfig(vocab_size=VOCABULARY, num_labels=1, **sizes)
        )
        causal.config._name_or_path, encoder.config._name_or_path = "causal", "encoder"
        options = {
            "reward_funcs": [causal, encoder.eval(), sum_of_tokens],
            "reward_processing_classes": [tokenizer(), tokenizer(), None],
        }
        return grpo(str(tmp_path / "model"), options, beta=0.5)

    trainer = twins(build, metrics=["loss", "reward"]).trainer
    causal, encoder, _ = trainer.reward_funcs
    for model in (trainer.model, trainer.ref_model, causal):
        assert 0 < patch_of(model).counts.computed < patch_of(model).counts.fed
    assert patch_of(encoder) is None
    padless.unpatch(trainer)
    assert not any(patch_of(model) for model in (trainer.model, trainer.ref_model, causal))


def test_a_model_that_is_patched_first_precomputes_its_reference_on_trees():
    stock = run(dpo(precompute_ref_log_probs=True))
    reference = padless.patch(small_model(initializer_range=0.19))
    trainer = dpo(options={"ref_model": reference}, precompute_ref_log_probs=True)
    assert 0 < patch_of(reference).counts.computed < patch_of(reference).counts.fed
    assert_same_update(stock, run(padless.patch(trainer)))


def test_grpo_resumes_within_a_generation():
    arguments = {"max_steps": 3, "num_iterations": 2, "save_strategy": "steps", "save_steps": 1}
    run(padless.patch(grpo(**arguments)))
    stock = run(grpo(**arguments | {"save_strategy": "no"}), resume_from_checkpoint="run/checkpoint-1")
    patched = run(padless.patch(grpo(**arguments)), resume_from_checkpoint="run/checkpoint-1")
    assert_same_update(stock, patched)
    assert min(patched.logged("padless/token_ratio")) > 2


def test_bfloat16_autocast(fast_bfloat16):
    patched = twins(lambda: dpo(bf16=True, max_steps=1), tolerance=0.05)
    assert patched.computed < patched.fed


@pytest.mark.parametrize("completion_only", [True, False])
def test_the_fused_head_scores_labels_alone(monkeypatch, completion_only):
    from trl.trainer import utils

    scored, apply, uses_triton = [], utils._ChunkedLogProbFunction.apply, utils._use_triton
    monkeypatch.setattr(
        utils._ChunkedLogProbFunction, "apply", lambda *args: scored.append(len(args[0])) or apply(*args)
    )
    trainer = padless.patch(sft(completion_only_loss=completion_only))
    trainer.train()
    batches = trainer.get_train_dataloader()
    assert sum(scored) == sum(int((batch["labels"][:, 1:] != -100).sum()) for batch in batches)
    assert utils._use_triton is uses_triton


def test_a_step_without_any_label_changes_nothing():
    patched = run(padless.patch(grpo(mask_truncated_completions=True)))  # No rollout ends in EOS.
    assert patched.logged("loss") == [0, 0]
    assert not patched.update.any()


def test_an_unknown_trl_has_its_models_patched_alone(monkeypatch, caplog):
    known = run(padless.patch(grpo()))
    trainer = grpo()
    monkeypatch.setattr(trl, "__version__", "1.200.0")
    unknown = run(padless.patch(trainer))
    assert "this is TRL 1.200.0, so it patches the models alone" in caplog.text
    assert_same_update(known, unknown)
    assert known.computed < unknown.computed < unknown.fed


@pytest.mark.parametrize(
    ("build", "advice"),
    [
        (lambda: sft_with_lora(lora_dropout=0.05), r"Set `lora_dropout=0` in the LoRA config to save \d+%"),
        (lambda: grpo(small_model("gpt2", resid_pdrop=0.1)), r"`disable_dropout=True` in GRPOConfig to save [5-7]\d%"),
        (
            lambda: grpo(per_device_train_batch_size=1, gradient_accumulation_steps=8),
            r"`per_device_train_batch_size=4` and `gradient_accumulation_steps=2` to save [5-7]\d%",
        ),
        (lambda: grpo(steps_per_generation=8), r"several optimizer steps.*`gradient_accumulation_steps=8`.*save \d+%"),
    ],
)
def test_advice_names_the_setting_and_the_saving(build, advice, caplog):
    padless.patch(build()).train()
    assert re.search(advice, caplog.text)
