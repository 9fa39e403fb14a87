"""A flat row gives the loss and gradient of its examples run alone."""

import copy
import itertools
import subprocess
import sys

import pytest
import torch
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AttentionInterface, AutoModelForCausalLM

from helpers import sweep
from padless import FlatModel, PadlessError
from padless.batching.tree import Tree
from padless.model.attention.attend import TreeHandle
from padless.model.hugging_face import attention
from padless.model.loss import LogitRules, chunked_loss
from tiny_models import (
    ARCHITECTURES,
    RELATED,
    UNRELATED,
    assert_same_as_alone,
    example,
    flat_batch,
    gradient,
    loss_alone,
    tiny_model,
    with_reference,
)

pytestmark = pytest.mark.quick


def checkpoint_layers(model, how):
    if how == "transformers":
        model.gradient_checkpointing_enable()
    elif how == "composable":
        for layer in next(each for each in model.modules() if isinstance(each, torch.nn.ModuleList)):
            composable_checkpoint(layer)
    elif how:
        apply_activation_checkpointing(
            model,
            lambda layer: checkpoint_wrapper(layer, CheckpointImpl[how]),
            lambda module: type(module).__name__.endswith(("DecoderLayer", "GPT2Block", "GPTNeoXLayer")),
        )


CHECKPOINTING = [None, "transformers", "REENTRANT", "NO_REENTRANT", "composable"]
EACH_ONCE = [*itertools.product(ARCHITECTURES, [None]), *itertools.product(["llama", "gpt2"], CHECKPOINTING)]


@pytest.mark.parametrize("shares", [pytest.param(False, marks=pytest.mark.slow), True])
@pytest.mark.parametrize(
    ("architecture", "checkpointing"), sweep(itertools.product(ARCHITECTURES, CHECKPOINTING), always=EACH_ONCE)
)
def test_loss_and_gradient_are_those_of_each_example_alone(architecture, shares, checkpointing):
    model, reference = with_reference(architecture)
    wrapped = FlatModel(model, share_prefixes=shares)
    checkpoint_layers(model, checkpointing)
    output = assert_same_as_alone(wrapped, reference, RELATED + UNRELATED)
    assert output.computed_tokens == (66 if shares else 145)
    assert output.logits is None


@pytest.mark.parametrize("architecture", ["gemma2", "mistral", "llama"])
def test_sequences_longer_than_a_block_of_queries(architecture):
    model, reference = with_reference(architecture, max_position_embeddings=2048)
    tokens = torch.randint(3, 512, (1500,), generator=torch.Generator().manual_seed(0)).tolist()
    assert_same_as_alone(
        FlatModel(model), reference, [example(tokens[:700], 9), example(tokens[:90] + tokens[900:], 9)]
    )


def test_changing_one_example_leaves_the_logits_of_the_next():
    model, reference = with_reference("llama")
    wrapped, second = FlatModel(model).eval(), [9, 8, 7, 6]
    alone = reference(torch.tensor([second])).logits
    for first in ([3, 4, 5], [100, 200, 300]):
        batch = flat_batch([example(first, 1), example(second, 1)])
        del batch["labels"]
        torch.testing.assert_close(wrapped(batch).logits[:, 3:], alone)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_no_tensor_is_as_large_as_a_square_mask_or_all_the_logits(architecture, monkeypatch):
    monkeypatch.setitem(sys.modules["padless.model.loss"]._CHUNK_LOGITS, "cpu", 512 * 64)
    wrapped = FlatModel(tiny_model(architecture)).train()
    batch = flat_batch([example(list(range(first, first + 50)), 1) for first in range(3, 23)])
    wrapped(flat_batch(UNRELATED))
    with LargestTensor() as largest:
        wrapped(batch).loss.backward()
    assert largest.elements < 1000 * 512 / 2


def test_a_microbatch_without_targets_has_a_zero_loss_and_gives_every_weight_a_zero_gradient():
    wrapped = FlatModel(tiny_model("llama")).train()
    loss = wrapped(flat_batch([([0, 0], [-100, -100])])).loss
    loss.backward()
    assert loss == 0
    assert all(each.grad is not None and not each.grad.any() for each in wrapped.parameters())


def test_a_model_that_does_something_unknown_to_its_logits_keeps_its_loss(caplog):
    model, reference = with_reference("llama")
    for each in (model, reference):
        each.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    assert assert_same_as_alone(FlatModel(model), reference, UNRELATED).logits is not None
    assert "logits of all targets are held at once" in caplog.text


def test_under_autocast_the_gradient_is_close_and_reaches_every_weight():
    model, reference = with_reference("llama", initializer_range=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        output = FlatModel(model).train()(flat_batch(RELATED))
    output.loss.backward()
    loss_alone(reference, RELATED).backward()
    assert (output.logits, output.computed_tokens) == (None, 44)
    assert (gradient(model) - gradient(reference)).norm() < 0.03 * gradient(reference).norm()


@pytest.mark.parametrize(
    ("architecture", "overrides", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("gpt2", {"resid_pdrop": 0.1}, "dropout"),
    ],
)
def test_sharing_turns_itself_off_and_says_so_once(architecture, overrides, reason, caplog):
    wrapped = FlatModel(tiny_model(architecture, **overrides)).train()
    assert [wrapped(flat_batch(RELATED)).computed_tokens for _ in range(2)] == [113, 113]
    assert caplog.text.count("`share_prefixes` is off") == 1
    assert reason in caplog.text


def test_the_router_loss_is_added_as_in_the_stock_model():
    model, reference = with_reference("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batch = flat_batch(UNRELATED[:1])
    expected = reference(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    torch.testing.assert_close(FlatModel(model).train()(batch).loss, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("spread", [0.02, 0.2])
def test_the_start_up_check_catches_a_leak(monkeypatch, spread, dtype, caplog):
    attend = attention.attend

    def leaking(query, key, value, handle, rules, sinks):
        return attend(query, key, value, TreeHandle(Tree([len(query)])), rules, sinks)

    monkeypatch.setattr(attention, "attend", leaking)
    model = tiny_model("llama", initializer_range=spread).to(dtype)
    torch.testing.assert_close(
        FlatModel(model)(flat_batch(UNRELATED)).loss, loss_alone(model, UNRELATED).float(), atol=0, rtol=0.02
    )
    assert "layers are run on each sequence" in caplog.text
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + output.roll(1, 1).cumsum(1))
    with pytest.raises(PadlessError, match=r"attention leaks.*collator: padded"):
        FlatModel(model)(flat_batch(UNRELATED))


PYTHIA, GPT2 = "EleutherAI/pythia-160m", "openai-community/gpt2"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_autocast"),
    sweep(itertools.product([PYTHIA, GPT2], [False, True]), always=[(PYTHIA, False)]),
)
@pytest.mark.usefixtures("fast_bfloat16")
@pytest.mark.once
def test_sound_models_with_rough_logits_pass_the_check_in_bf16_and_fail_it_when_they_leak(name, is_autocast):
    try:
        model = AutoModelForCausalLM.from_pretrained(name).to(torch.float32 if is_autocast else torch.bfloat16)
    except OSError:
        pytest.skip(f"the model hub does not serve {name} here")
    with torch.autocast("cpu", torch.bfloat16, is_autocast):
        output = FlatModel(model)(flat_batch(RELATED))
        assert (output.computed_tokens, output.logits) == (44, None)
        mlp = next(module for name, module in model.named_modules() if name.endswith(".5.mlp"))
        mlp.register_forward_hook(lambda module, inputs, output: output + 0.3 * output.roll(5, 1))
        with pytest.raises(PadlessError, match="collator: padded"):
            FlatModel(model)(flat_batch(RELATED))


def test_an_overflow_on_another_rank_is_no_refusal():
    def overflow(*_):
        raise RuntimeError("CUDA out of memory encountered on a different rank")

    model = tiny_model("llama")
    model.model.norm.register_forward_hook(overflow)
    with pytest.raises(RuntimeError, match="different rank"):
        FlatModel(model)(flat_batch(UNRELATED))


def test_in_fp16_the_heads_gradient_does_not_overflow_where_its_unscaled_sum_would():
    hidden = torch.full((400, 8), 300.0, dtype=torch.float16)
    weight, targets = torch.zeros(16, 8, dtype=torch.float16, requires_grad=True), torch.zeros(400, dtype=torch.long)
    (chunked_loss(hidden, weight, None, targets, LogitRules())[0] / 400).backward()
    expected = torch.full((16, 8), 300 / 16).index_fill(0, targets[:1], -300 * 15 / 16)
    torch.testing.assert_close(weight.grad.float(), expected, rtol=2e-3, atol=0)


def test_fp8_layers_get_a_multiple_of_16_tokens():
    class Linear(torch.nn.Linear):
        __module__ = "transformer_engine.pytorch.module.linear"

        def forward(self, hidden):
            assert hidden.shape[1] % 16 == 0
            return super().forward(hidden)

    model, reference = with_reference("llama")
    model.model.layers[0].mlp.up_proj.__class__ = Linear
    assert assert_same_as_alone(FlatModel(model), reference, RELATED).computed_tokens == 44


def test_other_batches_and_generation_use_the_attention_that_the_model_came_with():
    calls, model = [], tiny_model("llama")

    def own(module, query, *arguments, **keywords):
        calls.append(query.shape)
        return query.transpose(1, 2).contiguous(), None

    AttentionInterface.register("own", own)
    model.config._attn_implementation = "own"
    wrapped = FlatModel(model)
    wrapped(flat_batch(UNRELATED)).loss.backward()
    assert (calls, model.config._attn_implementation) == ([], "own")
    wrapped({"input_ids": torch.ones(3, 5, dtype=torch.long)})
    wrapped.generate(torch.ones(1, 4, dtype=torch.long), max_new_tokens=1)
    assert calls == [(3, 4, 5, 8)] * 2 + [(1, 4, 4, 8)] * 2


def test_two_forward_passes_and_a_stock_one_may_share_a_checkpointed_backward_pass():
    model, reference = with_reference("llama")
    checkpoint_layers(model, "REENTRANT")
    wrapped, parts = FlatModel(model).train(), (RELATED, UNRELATED)
    (loss_alone(model, RELATED[:1]) + sum(wrapped(flat_batch(each)).loss for each in parts)).backward()
    sum(loss_alone(reference, each) for each in (RELATED[:1], *parts)).backward()
    torch.testing.assert_close(gradient(model), gradient(reference))


def test_a_checkpoint_function_of_another_library_runs_layers_again_as_flat_rows():
    class Checkpoint(torch.autograd.Function):
        @staticmethod
        def forward(ctx, function, hidden):
            ctx.function, ctx.hidden = function, hidden.detach().requires_grad_()
            return function(hidden)

        @staticmethod
        def backward(ctx, grad):
            with torch.enable_grad():
                ctx.function(ctx.hidden).backward(grad)
            return None, ctx.hidden.grad

    def foreign(module, hidden_states, **keywords):
        return Checkpoint.apply(lambda hidden: module(hidden, **keywords)[0], hidden_states), None

    model, reference = with_reference("llama")
    model.model.layers[1].self_attn = checkpoint_wrapper(model.model.layers[1].self_attn, checkpoint_fn=foreign)
    assert_same_as_alone(FlatModel(model), reference, RELATED)


def test_checkpointing_that_would_forget_the_sequences_is_refused():
    model = tiny_model("llama")
    model.model.layers[1].forward = torch.no_grad()(model.model.layers[1].forward)
    with pytest.raises(PadlessError, match="checkpointed by other means"):
        FlatModel(model)(flat_batch(UNRELATED))


@pytest.mark.parametrize("architecture", ["bloom"])
def test_a_model_with_an_attention_of_its_own_is_refused(architecture):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "ffn_dim": 32,
        "word_embed_proj_dim": 32,
    }
    with pytest.raises(PadlessError, match="collator: padded"):
        FlatModel(tiny_model(architecture, **sizes))(flat_batch(UNRELATED))


def test_the_start_up_check_draws_no_random_number():
    first = FlatModel(tiny_model("gpt2", resid_pdrop=0.3)).train()
    checked = copy.deepcopy(first)
    checked(flat_batch(UNRELATED))
    losses = []
    for each in (first, checked):
        torch.manual_seed(1)
        losses.append(each(flat_batch(UNRELATED)).loss)
    assert losses[0] == losses[1] != first(flat_batch(UNRELATED)).loss


def test_a_sequence_beyond_learned_positions_is_refused():
    with pytest.raises(PadlessError, match="has 19 tokens, and the model has positions for 16"):
        FlatModel(tiny_model("gpt2", n_positions=16))(flat_batch(UNRELATED))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("module", "absent"),
    [("padless.model.flat_model", "composer llmfoundry pydantic xxhash"), ("padless.order.shuffle", "torch pydantic")],
)
@pytest.mark.once
def test_the_lower_layers_import_without_the_hosts(module, absent):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); import {module}"
    subprocess.run([sys.executable, "-c", code], check=True)
