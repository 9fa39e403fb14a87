"""Models that change after their first pass, a second thread, wrong ids, and the memory of evaluation."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import CheckpointImpl, checkpoint_wrapper
from torch.utils._python_dispatch import TorchDispatchMode

from helpers import write_rows
from padless import FlatModel, PadlessError, Steps
from padless.model import loss, scorer
from tiny_models import (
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

peft = pytest.importorskip("peft")


def lora(*targets, **settings):
    return peft.LoraConfig("CAUSAL_LM", target_modules=list(targets), init_lora_weights=False, **settings)


def assert_still_same(wrapped):
    wrapped.zero_grad()
    return assert_same_as_alone(wrapped, copy.deepcopy(wrapped.model), RELATED)


def test_an_adapter_on_the_head_that_comes_after_the_first_pass_gets_its_gradient():
    wrapped = FlatModel(tiny_model("llama"))
    wrapped(flat_batch(RELATED))
    wrapped.model = peft.get_peft_model(wrapped.model, lora("lm_head", "q_proj"))
    assert_still_same(wrapped)
    assert wrapped.model.lm_head.lora_B["default"].weight.grad.any()
    wrapped.model = wrapped.model.merge_and_unload().requires_grad_()
    assert assert_still_same(wrapped).logits is None  # The head is plain again.


def test_the_dropout_of_a_later_adapter_stops_sharing_before_the_next_pass():
    model = peft.get_peft_model(tiny_model("llama"), lora("q_proj"))
    wrapped = FlatModel(model).train()
    assert wrapped(flat_batch(RELATED)).computed_tokens == 44
    model.add_adapter("later", lora("v_proj", lora_dropout=0.5))
    model.set_adapter("later")
    assert not wrapped.layout_options().shares_prefixes
    assert wrapped(flat_batch(RELATED)).computed_tokens == 113


def test_dropout_that_was_switched_off_is_off_in_a_later_adapter_too():
    wrapped = FlatModel(tiny_model("llama"))
    wrapped.scorer.backbone.is_dropout_off = True
    wrapped.model = peft.get_peft_model(wrapped.model, lora("q_proj", lora_dropout=0.5))
    assert wrapped.train()(flat_batch(RELATED)).loss == wrapped(flat_batch(RELATED)).loss


@pytest.mark.parametrize(("method", "settings"), [("OFTConfig", {"module_dropout": 0.5}), ("PveraConfig", {"r": 4})])
def test_noise_of_other_kinds_stops_sharing(method, settings):
    if not hasattr(peft, method):
        pytest.skip(f"this PEFT has no {method}")
    model = peft.get_peft_model(tiny_model("llama"), getattr(peft, method)(target_modules=["q_proj"], **settings))
    assert not FlatModel(model).train().layout_options().shares_prefixes
    assert FlatModel(model).eval().layout_options().shares_prefixes


def test_each_state_of_the_adapters_is_checked_once(monkeypatch):
    checks, check = [], scorer.check
    monkeypatch.setattr(scorer, "check", lambda *arguments, **keys: checks.append(1) or check(*arguments, **keys))
    model = peft.get_peft_model(tiny_model("llama"), lora("q_proj"))
    model.add_adapter("other", lora("v_proj", "lm_head"))
    wrapped, batch = FlatModel(model), flat_batch(RELATED)
    for name in ("default", "other") * 2:
        model.set_adapter(name)
        assert_still_same(wrapped)
        model.merge_adapter()
        torch.testing.assert_close(wrapped(batch).loss, loss_alone(model, RELATED))
        model.unmerge_adapter()
    assert len(checks) == 4


class MixingAdapter(nn.Module):
    """It starts at zero, and once trained it adds the mean of the row."""

    def __init__(self, layer):
        super().__init__()
        self.layer, self.gate = layer, nn.Parameter(torch.zeros(32))

    def forward(self, hidden):
        return self.layer(hidden) + self.gate * hidden.mean(1, keepdim=True)


def test_a_later_adapter_that_starts_at_zero_and_would_leak_is_refused_each_time():
    wrapped = FlatModel(tiny_model("llama"))
    wrapped(flat_batch(RELATED))
    layer = wrapped.model.model.layers[0]
    layer.mlp = MixingAdapter(layer.mlp)
    for _ in range(2):
        with pytest.raises(PadlessError, match="leaks"):
            wrapped(flat_batch(RELATED))
    assert not layer.mlp.gate.any()


def test_adaloras_regulariser_counts_once_in_a_step_of_several_microbatches(numbers):
    config = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], total_step=10)
    wrapped = FlatModel(peft.get_peft_model(tiny_model("llama"), config))
    rows = [{"prompt": f"{first} 4 5 6", "response": "7 8 9"} for first in range(10, 14)]
    totals = []
    for size in (1, 4):
        dataset = {"path": write_rows("rows.jsonl", rows), "max_seq_len": 10}
        step = next(iter(Steps("finetuning", numbers, dataset, global_batch_size=4, microbatch_size=size)))
        outputs = [wrapped(microbatch) for microbatch in step]
        losses = torch.cat([output.target_losses for output in outputs])
        totals.append((len(outputs), sum(output.loss for output in outputs) - losses.mean()))
    assert totals[0][0] > totals[1][0]
    assert totals[0][1] > 1
    torch.testing.assert_close(totals[0][1], totals[1][1])


@pytest.mark.parametrize("is_flat", [True, False])
@pytest.mark.parametrize("way", ["torch", "transformers"])
def test_lora_trains_under_reentrant_checkpointing(way, is_flat):
    model = peft.get_peft_model(tiny_model("llama"), lora("q_proj")).train()
    reference, layers = copy.deepcopy(model), model.base_model.model.model.layers
    if way == "torch":
        for index, layer in enumerate(layers):
            layers[index] = checkpoint_wrapper(layer, CheckpointImpl.REENTRANT)
    else:
        model.gradient_checkpointing_enable({"use_reentrant": True})
    if is_flat:
        assert_same_as_alone(FlatModel(model), reference, RELATED)
        return
    tokens = torch.arange(5, 15)[None]
    FlatModel(model)({"input_ids": tokens, "labels": tokens}).loss.backward()
    reference(input_ids=tokens, labels=tokens).loss.backward()
    torch.testing.assert_close(gradient(model), gradient(reference))


def attributes_of(model):
    return [dict(vars(owner)) for owner in (model.config, *model.modules())]


@pytest.mark.parametrize("is_in_backward", [False, True])
def test_a_second_thread_is_refused_and_no_patch_stays(is_in_backward):
    model, reference = with_reference("llama")
    model.gradient_checkpointing_enable()
    wrapped, tokens = FlatModel(model).train(), torch.arange(5, 15)[None]
    wrapped(flat_batch(RELATED))
    calls = [
        lambda: wrapped(flat_batch(UNRELATED)),
        lambda: FlatModel(model)(flat_batch(UNRELATED)),
        lambda: wrapped({"input_ids": tokens}),
        lambda: wrapped.generate(tokens, max_new_tokens=1),
        lambda: model(tokens),
    ]
    first_thread, passes, errors = threading.get_ident(), [], []

    def interrupt(*_):
        if threading.get_ident() == first_thread:
            passes.append(1)
            if len(passes) == 1 + is_in_backward:
                with ThreadPoolExecutor(1) as pool:
                    errors.extend(pool.submit(call).exception() for call in calls)

    model.model.layers[1].mlp.register_forward_pre_hook(interrupt)
    before = attributes_of(model)
    assert_same_as_alone(wrapped, reference, RELATED)
    assert [type(error) for error in errors] == [PadlessError] * len(calls)
    assert all("Another thread is running this model" in str(error) for error in errors)
    assert attributes_of(model) == before
    with ThreadPoolExecutor(1) as pool:  # One after the other is fine.
        torch.testing.assert_close(pool.submit(calls[0]).result().loss, loss_alone(reference, UNRELATED))


@pytest.mark.parametrize(
    ("tokens", "labels", "cause"),
    [
        ([5, 512, 6], [-100, -100, 6], "token id 512, but the model has only 512 embeddings"),
        ([5, 6, 7], [-100, 600, 7], "token id 600"),
        ([5, -100, 7], [-100, -100, 7], "`input_ids` has -100"),
        ([5, 6, 7], [-100, -1, 7], "`labels` has -1"),
    ],
)
def test_an_id_without_an_embedding_is_named(tokens, labels, cause):
    wrapped = FlatModel(tiny_model("llama"))
    padded = {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}
    for batch in (flat_batch([(tokens, labels)]), padded):
        with pytest.raises(PadlessError, match=cause):
            wrapped(batch)


def test_an_id_without_an_embedding_is_named_in_a_loaders_batch_that_was_edited(numbers):
    dataset = {"path": write_rows("rows.jsonl", [{"prompt": "4 5 6", "response": "7 8"}]), "max_seq_len": 10}
    (microbatch,) = next(iter(Steps("finetuning", numbers, dataset, global_batch_size=1)))
    microbatch["input_ids"] = microbatch["input_ids"] + 1000
    with pytest.raises(PadlessError, match="token id 1008"):
        FlatModel(tiny_model("llama"))(microbatch)


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.numel())
        return result


def test_without_gradients_the_logits_are_held_only_if_they_are_asked_for(monkeypatch):
    monkeypatch.setitem(loss._CHUNK_LOGITS, "cpu", 512 * 64)
    wrapped = FlatModel(tiny_model("llama"))
    batch = flat_batch([example(list(range(first, first + 50)), 1) for first in range(3, 23)])
    wrapped(flat_batch(UNRELATED))
    with LargestTensor() as in_training:
        wrapped(batch).loss.backward()
    with torch.no_grad():
        with LargestTensor() as in_evaluation:
            output = wrapped(batch)
        with_logits = wrapped(batch, return_logits=True)
    assert in_evaluation.elements <= in_training.elements < with_logits.logits.numel() == 980 * 512
    torch.testing.assert_close(output.loss, with_logits.loss)
    for use in (
        lambda: output.logits.argmax(-1),
        lambda: output["logits"][0],
        lambda: torch.softmax(output.logits, -1),
    ):
        with pytest.raises(PadlessError, match="return_logits=True"):
            use()
