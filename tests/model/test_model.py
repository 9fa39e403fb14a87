"""A flat row gives the loss and gradient of its examples run alone."""

import copy
import subprocess
import sys

import pytest
import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from llmfoundry.metrics import TokenAccuracy
from peft import LoraConfig
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    apply_activation_checkpointing,
    checkpoint_wrapper,
)
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import GenerationConfig

from padless import CausalLM, PadlessError
from padless.model import hugging_face
from padless.model.attention import Layout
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


def checkpoint_layers(model, how):
    if how == "transformers":
        model.gradient_checkpointing_enable()
    elif how:
        apply_activation_checkpointing(
            model,
            lambda layer: checkpoint_wrapper(layer, CheckpointImpl[how]),
            lambda module: type(module).__name__.endswith(("DecoderLayer", "GPT2Block", "GPTNeoXLayer")),
        )


@pytest.mark.parametrize("checkpointing", [None, "transformers", "REENTRANT", "NO_REENTRANT"])
@pytest.mark.parametrize("shares", [False, True])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_loss_and_gradient_are_those_of_each_example_alone(architecture, shares, checkpointing):
    model, reference = with_reference(architecture)
    wrapped = CausalLM(model, share_prefixes=shares)
    checkpoint_layers(model, checkpointing)
    output = assert_same_as_alone(wrapped, reference, RELATED + UNRELATED)
    assert output.computed_tokens == (66 if shares else 145)
    assert output.logits is None


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_lora_has_the_same_gradient(targets):
    def adapted(wrapper):
        model = tiny_model("llama")
        return wrapper(model, peft_config=LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False))

    assert_same_as_alone(adapted(CausalLM), adapted(HuggingFaceModel).model, RELATED)


@pytest.mark.parametrize("architecture", ["gemma2", "mistral", "llama"])
def test_sequences_longer_than_a_block_of_queries(architecture):
    model, reference = with_reference(architecture, max_position_embeddings=2048)
    tokens = torch.randint(3, 512, (1500,), generator=torch.Generator().manual_seed(0)).tolist()
    assert_same_as_alone(CausalLM(model), reference, [example(tokens[:700], 9), example(tokens[:90] + tokens[900:], 9)])


def test_changing_one_example_leaves_the_logits_of_the_next():
    model, reference = with_reference("llama")
    wrapped, second = CausalLM(model).eval(), [9, 8, 7, 6]
    alone = reference(torch.tensor([second])).logits
    for first in ([3, 4, 5], [100, 200, 300]):
        batch = flat_batch([example(first, 1), example(second, 1)])
        del batch["labels"]
        torch.testing.assert_close(wrapped(batch).logits[:, 3:], alone)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_prompt_left_padded_in_a_batch_has_the_logits_and_greedy_output_of_the_stock_model(architecture):
    model, reference = with_reference(architecture)
    wrapped, short = CausalLM(model).eval(), [5, 6, 7]
    ids, mask = torch.tensor([[0] * 6 + short, list(range(10, 19))]), torch.tensor([[0] * 6 + [1] * 3, [1] * 9])
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": (mask.cumsum(1) - 1).clamp(min=0),
        "use_cache": False,
    }
    expected = reference.eval()(torch.tensor([short])).logits[0]
    torch.testing.assert_close(wrapped(batch).logits[0, 6:], expected, atol=1e-4, rtol=1e-4)

    options = {"generation_config": GenerationConfig(max_new_tokens=8, eos_token_id=None), "use_model_defaults": False}
    found = wrapped.generate(ids, attention_mask=mask, pad_token_id=0, **options)[0, 6:]
    assert found.tolist() == reference.generate(torch.tensor([short]), use_cache=False, **options)[0].tolist()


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
    wrapped = CausalLM(tiny_model(architecture)).train()
    batch = flat_batch([example(list(range(first, first + 50)), 1) for first in range(3, 23)])
    wrapped(flat_batch(UNRELATED))
    with LargestTensor() as largest:
        wrapped(batch).loss.backward()
    assert largest.elements < 1000 * 512 / 3


def test_evaluation_has_logits_only_where_there_is_a_label():
    assert CausalLM(tiny_model("llama")).eval()(flat_batch(UNRELATED)).logits.shape == (1, 14 + 1 + 10, 512)


@pytest.mark.parametrize("is_training", [True, False])
@pytest.mark.parametrize("metric_class", [LanguageCrossEntropy, LanguagePerplexity, TokenAccuracy])
def test_metrics_keep_their_values(metric_class, is_training):
    model, reference = with_reference("gemma2")
    echoes = example([5] * 9 + [6] * 9, 2)  # Tied embeddings make a random model repeat its input, so some are right.
    found, expected = metric_class(), metric_class()
    wrapped, stock = CausalLM(model, metrics=[found]).train(is_training), HuggingFaceModel(reference, use_logits=True)
    for examples in ([*RELATED, echoes], [([3, 4], [-100, -100])]):
        batch = flat_batch(examples)
        wrapped.update_metric(batch, wrapped.eval_forward(batch, wrapped(batch) if is_training else None), found)
    for tokens, labels in [*RELATED, echoes]:
        batch = {"input_ids": torch.tensor([tokens]), "labels": torch.tensor([labels])}
        stock.update_metric(batch, stock.eval_forward(batch), expected)
    assert expected.compute() > 0
    torch.testing.assert_close(found.compute(), expected.compute())


def test_another_train_metric_gets_real_logits():
    class Custom(LanguageCrossEntropy):
        pass

    assert CausalLM(tiny_model("llama"), metrics=[Custom()]).train()(flat_batch(UNRELATED)).logits.shape[-1] == 512


def test_a_microbatch_without_targets_has_a_zero_loss_and_gives_every_weight_a_zero_gradient():
    wrapped = CausalLM(tiny_model("llama")).train()
    loss = wrapped(flat_batch([([0, 0], [-100, -100])])).loss
    loss.backward()
    assert loss == 0
    assert all(each.grad is not None and not each.grad.any() for each in wrapped.parameters())


def test_a_model_that_does_something_unknown_to_its_logits_keeps_its_loss():
    model, reference = with_reference("llama")
    for each in (model, reference):
        each.lm_head.register_forward_hook(lambda module, inputs, logits: logits * 1.5)
    assert assert_same_as_alone(CausalLM(model), reference, UNRELATED).logits is not None


def test_under_autocast_the_gradient_is_close_and_reaches_every_weight():
    model, reference = with_reference("llama", initializer_range=0.05)
    with torch.autocast("cpu", torch.bfloat16):
        output = CausalLM(model).train()(flat_batch(RELATED))
    output.loss.backward()
    loss_alone(reference, RELATED).backward()
    assert (output.logits, output.computed_tokens) == (None, 44)
    assert (gradient(model) - gradient(reference)).norm() < 0.03 * gradient(reference).norm()


@pytest.mark.parametrize(
    ("architecture", "overrides", "reason"),
    [
        ("llama", {"attention_dropout": 0.1}, "dropout"),
        ("gpt2", {"resid_pdrop": 0.1}, "dropout"),
        ("mixtral", {"output_router_logits": True}, "router loss"),
    ],
)
def test_sharing_turns_itself_off_and_says_so_once(architecture, overrides, reason, caplog):
    wrapped = CausalLM(tiny_model(architecture, **overrides)).train()
    assert [wrapped(flat_batch(RELATED)).computed_tokens for _ in range(2)] == [113, 113]
    assert caplog.text.count("`share_prefixes` is off") == 1
    assert reason in caplog.text


def test_the_router_loss_is_added_as_in_the_stock_model():
    model, reference = with_reference("mixtral", output_router_logits=True, router_aux_loss_coef=0.5)
    batch = flat_batch(UNRELATED[:1])
    expected = reference(input_ids=batch["input_ids"], labels=batch["labels"]).loss
    torch.testing.assert_close(CausalLM(model).train()(batch).loss, expected)


@pytest.mark.parametrize("spread", [0.02, 0.2])
def test_the_start_up_check_catches_a_leak(monkeypatch, spread):
    attend = hugging_face.attend

    def leaking(query, key, value, layout, rules):
        layout.uses += 1
        return attend(query, key, value, Layout([len(query)], [len(query)], None, query.device), rules)

    monkeypatch.setattr(hugging_face, "attend", leaking)
    with pytest.raises(PadlessError, match=r"attention leaks.*collator: padded"):
        CausalLM(tiny_model("llama", initializer_range=spread))(flat_batch(UNRELATED))


@pytest.mark.parametrize("architecture", ["opt", "bloom"])
def test_a_model_with_an_attention_of_its_own_is_refused(architecture):
    sizes = {
        "hidden_size": 32,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "ffn_dim": 32,
        "word_embed_proj_dim": 32,
    }
    with pytest.raises(PadlessError, match="collator: padded"):
        CausalLM(tiny_model(architecture, **sizes))(flat_batch(UNRELATED))


def test_the_start_up_check_draws_no_random_number():
    first = CausalLM(tiny_model("gpt2", resid_pdrop=0.3)).train()
    checked = copy.deepcopy(first)
    checked(flat_batch(UNRELATED))
    losses = []
    for each in (first, checked):
        torch.manual_seed(1)
        losses.append(each(flat_batch(UNRELATED)).loss)
    assert losses[0] == losses[1] != first(flat_batch(UNRELATED)).loss


def test_a_sequence_beyond_learned_positions_is_refused():
    with pytest.raises(PadlessError, match="has 19 tokens, and the model has positions for 16"):
        CausalLM(tiny_model("gpt2", n_positions=16))(flat_batch(UNRELATED))


def test_flops_follow_the_real_lengths():
    wrapped = CausalLM(tiny_model("llama"))
    body = sum(each.numel() for name, each in wrapped.named_parameters() if "layers" in name or "norm" in name)
    expected = 6 * body * 32 + 6 * 512 * 32 * 25 + 12 * 2 * 32 * (19**2 + 2**2 + 11**2)
    assert wrapped.flops_per_batch(flat_batch(UNRELATED)) == expected


@pytest.mark.parametrize(
    ("module", "absent"),
    [("padless.model.hugging_face", "composer llmfoundry pydantic"), ("padless.plan.order", "torch pydantic")],
)
def test_the_lower_layers_import_without_the_hosts(module, absent):
    code = f"import sys; sys.modules.update(dict.fromkeys({absent.split()})); import {module}"
    subprocess.run([sys.executable, "-c", code], check=True)
