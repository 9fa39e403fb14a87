"""`padless.patch` on transformers' own Trainer. These run under transformers 4 and 5."""

import subprocess
import sys

import pytest
import torch
from transformers import Trainer

import padless
from padless.model.padded.model_patch import patch_of
from trainer_helpers import assert_same_update, plain_trainer, run, small_model, token_rows, twins

EVALUATED = {"eval_strategy": "steps", "eval_steps": 1}


def head_inputs(trainer):
    """Returns a list that will get the number of positions in each call of the head."""
    counts = []
    head = trainer.model.get_output_embeddings()
    head.register_forward_pre_hook(lambda module, args: counts.append(args[0].shape[:-1].numel()))
    return counts


@pytest.mark.quick
def test_trainer_makes_the_same_update_with_fewer_tokens():
    patched = twins(lambda: plain_trainer(gradient_checkpointing=True, **EVALUATED), metrics=["loss", "eval_loss"])
    lengths = [len(prompt + completion) for prompt, completion, _ in token_rows()]
    assert patched.fed == sum(lengths)  # The two steps are one epoch, and evaluation is counted apart.
    assert patched.computed <= patched.fed - 4 * 3 * 10
    fed, computed = patched.logged("padless/tokens_fed"), patched.logged("padless/tokens_computed")
    assert patched.logged("padless/token_ratio") == [fed[0] / computed[0], fed[1] / computed[1]]
    assert patched.logged("eval_padless/tokens_fed") == [sum(lengths[:6])] * 2


def test_left_padding_and_a_router_loss():
    def build():
        return plain_trainer(small_model("mixtral", output_router_logits=True, router_aux_loss_coef=0.5), side="left")

    patched = twins(build)
    assert patched.computed < patched.fed


def test_the_head_runs_only_at_labels_where_the_loss_alone_is_read():
    trainer = padless.patch(plain_trainer())
    counts = head_inputs(trainer)
    trainer.train()
    assert sum(counts) == sum(len(completion) for _, completion, _ in token_rows()) + 4  # One spare a microbatch.


def test_whoever_reads_logits_gets_them():
    class OwnLoss(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            loss, outputs = super().compute_loss(model, inputs, True, num_items_in_batch)
            loss = loss + outputs.logits[inputs["attention_mask"].bool()].square().mean()
            return (loss, outputs) if return_outputs else loss

    def mean_logit(prediction):
        return {"mean_logit": prediction.predictions[prediction.label_ids != -100].mean()}

    twins(lambda: plain_trainer(kind=OwnLoss))
    twins(lambda: plain_trainer(options={"compute_metrics": mean_logit}, **EVALUATED), metrics=["eval_mean_logit"])
    twins(lambda: plain_trainer(label_smoothing_factor=0.1))


def test_the_model_that_model_init_makes_is_patched():
    patched = twins(lambda: plain_trainer(options={"model_init": lambda: small_model()}))
    assert 0 < patched.computed < patched.fed


def test_a_run_resumes_from_a_checkpoint():
    def build():
        return plain_trainer(max_steps=3, save_strategy="steps", save_steps=1)

    stock = run(plain_trainer(max_steps=3))
    run(padless.patch(build()))
    resumed = run(padless.patch(build()), resume_from_checkpoint="run/checkpoint-1")
    assert_same_update(stock, resumed)
    assert len(resumed.logged("padless/tokens_fed")) == 3


def test_tokens_since_the_last_log_are_in_the_summary_and_reach_callbacks():
    from transformers import TrainerCallback

    reported = []

    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **others):
            reported.append(logs["padless/tokens_fed"])

    padless.patch(plain_trainer(logging_steps=500, options={"callbacks": [Reporter()]})).train()
    assert reported == [sum(len(prompt + completion) for prompt, completion, _ in token_rows())]


def test_without_sharing_only_the_padding_goes():
    patched = twins(plain_trainer, share_prefixes=False)
    assert patched.computed == patched.fed > 0


def test_unpatch_leaves_no_trace():
    def attributes(trainer):
        modules = trainer.model.modules()
        return set(vars(trainer)), [(set(vars(module)), len(module._forward_hooks)) for module in modules]

    stock, trainer = plain_trainer(), plain_trainer()
    for twin in (stock, trainer):
        twin.log = twin.log  # What the user has put in a method's place comes back.
    own_log = trainer.log
    assert padless.patch(padless.patch(trainer)) is trainer
    stock.train()
    trainer.train()
    assert padless.unpatch(trainer) is trainer
    assert attributes(trainer) == attributes(stock)
    assert trainer.log is own_log
    assert patch_of(trainer.model) is None


def test_a_model_that_leaks_is_refused_before_any_update():
    model = small_model()
    model.model.layers[0].mlp.register_forward_hook(lambda module, args, output: output + output.roll(1, 1))
    trainer = padless.patch(plain_trainer(model))
    with pytest.raises(padless.PadlessError, match=r"LlamaForCausalLM|llama"):
        trainer.train()
    assert all(torch.equal(*pair) for pair in zip(model.parameters(), small_model().parameters(), strict=True))


def test_what_cannot_work_is_refused():
    with pytest.raises(padless.PadlessError, match="a trainer of transformers or TRL, not str"):
        padless.patch("gpt2")
    trainer = plain_trainer()
    trainer.args._n_gpu = 2
    with pytest.raises(padless.PadlessError, match=r"nn\.DataParallel.*torchrun"):
        padless.patch(trainer)
    assert patch_of(trainer.model) is None


def test_small_microbatches_get_advice_with_the_true_saving(caplog):
    def computed(size, steps):
        arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": steps, "max_steps": 1}
        return run(padless.patch(plain_trainer(**arguments))).computed

    saving = 1 - computed(4, 1) / computed(1, 4)
    assert f"`per_device_train_batch_size=4` and `gradient_accumulation_steps=1` to save {saving:.0%}" in caplog.text


def test_dropout_gets_advice_that_names_the_setting(caplog):
    patched = run(padless.patch(plain_trainer(small_model(attention_dropout=0.1))))
    assert patched.computed == patched.fed
    assert caplog.text.count("`share_prefixes` is off") == 1
    assert "Set `attention_dropout=0.0` in the model's config to save" in caplog.text


@pytest.mark.sweep
def test_patching_a_model_imports_no_trainer():
    code = "import sys, padless; padless.patch; assert not {'trl', 'transformers.trainer'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
