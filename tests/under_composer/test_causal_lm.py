"""Composer's model wrapper."""

import pytest
import torch
from composer.metrics import LanguageCrossEntropy, LanguagePerplexity
from composer.models import HuggingFaceModel
from llmfoundry.metrics import TokenAccuracy
from peft import LoraConfig
from transformers import GenerationConfig

from architectures import build
from padless import CausalLM
from tiny_models import (
    ARCHITECTURES,
    RELATED,
    UNRELATED,
    assert_same_as_alone,
    example,
    flat_batch,
    tiny_model,
    with_reference,
)


@pytest.mark.parametrize("targets", [["q_proj", "v_proj"], ["q_proj", "lm_head"]])
def test_lora_has_the_same_gradient(targets):
    def adapted(wrapper):
        model = tiny_model("llama")
        return wrapper(model, peft_config=LoraConfig("CAUSAL_LM", target_modules=targets, init_lora_weights=False))

    assert_same_as_alone(adapted(CausalLM), adapted(HuggingFaceModel).model, RELATED)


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


def test_flops_follow_the_real_lengths():
    wrapped = CausalLM(tiny_model("llama"))
    body = sum(each.numel() for name, each in wrapped.named_parameters() if "layers" in name or "norm" in name)
    expected = 6 * body * 32 + 6 * 512 * 32 * 25 + 12 * 2 * 32 * (19**2 + 2**2 + 11**2)
    assert wrapped.flops_per_batch(flat_batch(UNRELATED)) == expected


def test_a_flop_count_that_cannot_be_made_is_left_out():
    assert not hasattr(CausalLM(build("mamba", head_dim=4, num_attention_heads=None)), "flops_per_batch")
