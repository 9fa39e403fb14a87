"""`padless.patch(model)`: a padded call runs as a tree, and gives the stock model's outputs at every real token."""

import copy
import functools
import inspect
import pickle

import pytest
import torch
import transformers
from accelerate import Accelerator
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from transformers import AutoModel, AutoModelForSequenceClassification

from architectures import build
from padded_calls import PREFIX, ROWS, assert_same_call, pad
from padless import FlatModel, PadlessError
from padless.model.padded.model_patch import patch_model, patch_of, unpatch_model
from tiny_models import RELATED, assert_same_as_alone, tiny_model

IS_V5 = transformers.__version__ >= "5"


def twins(model):
    stock = copy.deepcopy(model)
    patch_model(model)
    return model, stock


@functools.cache
def shared_twins(architecture):
    settings = {"sliding_window": 64} if architecture == "mistral" else {}
    return twins(tiny_model(architecture, **settings))


def computed_by(model, call):
    before = patch_of(model).counts.computed
    call()
    return patch_of(model).counts.computed - before


@st.composite
def padded_batches(draw):
    rows = []
    for _ in range(draw(st.integers(1, 5))):
        earlier = draw(st.sampled_from([PREFIX, *(tokens for tokens, _ in rows)]))
        tokens = earlier[: draw(st.integers(0, 30))] + draw(st.lists(st.integers(3, 6), max_size=5))
        mask = [0] * draw(st.sampled_from([0, 0, 1, 4])) + [1] * len(tokens)
        for place in draw(st.lists(st.integers(0, len(mask)), max_size=2)) if draw(st.booleans()) else ():
            mask.insert(place, 0)
        rows.append((tokens, mask))
    width = max(len(mask) for _, mask in rows) + draw(st.integers(1, 3))
    mask = torch.tensor([mask + [0] * (width - len(mask)) for _, mask in rows])
    input_ids = torch.zeros_like(mask)
    input_ids[mask == 1] = torch.tensor([token for tokens, _ in rows for token in tokens], dtype=torch.long)
    batch = {"input_ids": input_ids, "attention_mask": mask}
    numbering = draw(st.sampled_from(["none", "count", "gaps"]))
    if numbering != "none":
        counts = (mask.cumsum(1) - 1).clamp(min=0)
        batch["position_ids"] = counts if numbering == "count" else 2 * counts + torch.arange(len(rows))[:, None] // 2
    return batch


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mistral", "gemma2"])
@settings(max_examples=25)
@given(batch=padded_batches())
def test_any_padded_batch_gives_the_stock_outputs_and_gradients(architecture, batch):
    model, stock = shared_twins(architecture)
    computed = computed_by(model, lambda: assert_same_call(model, stock, batch))
    if architecture != "gemma2" and batch["attention_mask"].any():  # Gemma's window of 6 counts the holes.
        assert computed <= batch["attention_mask"].sum()


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_prefixes_are_computed_once_in_the_decoder_and_in_the_head(architecture, side):
    model, stock = twins(tiny_model(architecture))
    batch, tree_size = pad(ROWS, side), sum(map(len, ROWS)) - 2 * len(PREFIX)
    assert computed_by(model, lambda: assert_same_call(model, stock, batch)) == tree_size
    widths = []
    model.model.norm.register_forward_hook(lambda _, given, output: widths.append(output.shape[:2].numel()))
    model.lm_head.forward = lambda hidden: (widths.append(hidden.shape[1]), hidden @ model.lm_head.weight.T)[1]
    model(**batch)
    assert widths == [tree_size, tree_size + 1]  # The head also runs on one position of padding.


@pytest.mark.skipif(not IS_V5, reason="transformers 4 has neither model.")
@pytest.mark.parametrize("architecture", ["hunyuan_v1_dense", "beam"])
def test_a_rotary_model_that_minds_where_a_sequence_starts_keeps_the_stock_positions(architecture, fast_bfloat16):
    """One has a norm after the rotation, whose weights start equal. The other scales queries, very little at first."""
    model, stock = twins(build(architecture))
    batch = pad([*ROWS, list(range(100, 140))], "left")
    assert computed_by(model, lambda: assert_same_call(model, stock, batch)) == batch["attention_mask"].sum()
    rough = copy.deepcopy(model).bfloat16()
    assert computed_by(rough, lambda: rough(**batch)) == batch["attention_mask"].sum()


def test_rows_without_a_mask_share_and_logits_to_keep_is_honoured():
    model, stock = shared_twins("llama")
    input_ids = torch.tensor([[*PREFIX, 5, 6], [*PREFIX, 7, 8]])
    for kept in (0, 3, torch.tensor([1, 12])):
        assert computed_by(model, functools.partial(model, input_ids, logits_to_keep=kept)) == len(PREFIX) + 4
        found, expected = (own(input_ids, logits_to_keep=kept).logits for own in (model, stock))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_a_tuple_has_its_items_where_the_stock_one_has_them():
    model, stock = shared_twins("llama")
    batch = pad(ROWS, "right")
    found, expected = (own(**batch, output_hidden_states=True, return_dict=False) for own in (model, stock))
    assert len(found) == len(expected) == 3
    assert [state.shape for state in found[2]] == [state.shape for state in expected[2]]


@pytest.mark.parametrize("has_bounds", [False, True])
def test_the_sequences_of_packed_rows_are_kept_apart(has_bounds):
    model, stock = shared_twins("llama")
    batch = {
        "input_ids": torch.tensor([[token for row in ROWS for token in row]]),
        "position_ids": torch.cat([torch.arange(len(row)) for row in ROWS])[None],
    }
    if has_bounds:
        bounds = torch.tensor([0, *map(len, ROWS), 0]).cumsum(0).int()
        batch |= {"cu_seq_lens_q": bounds, "cu_seq_lens_k": bounds, "max_length_q": 20, "max_length_k": 20}
    expected = torch.cat([stock(torch.tensor([row])).logits for row in ROWS], 1)
    assert computed_by(model, lambda: model(**batch)) < batch["input_ids"].numel()
    torch.testing.assert_close(model(**batch).logits, expected, atol=1e-4, rtol=1e-4)


def test_the_routers_loss_is_exact_though_prefixes_are_shared():
    model, stock = twins(build("mixtral", output_router_logits=True, router_aux_loss_coef=0.5))
    batch = pad(ROWS, "right", has_labels=True)
    assert computed_by(model, lambda: assert_same_call(model, stock, batch)) < batch["attention_mask"].sum()
    torch.testing.assert_close(model(**batch).aux_loss, stock(**batch).aux_loss)


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_classifier_and_a_bare_decoder_share_too(side):
    config, batch = tiny_model("llama").config, pad(ROWS, side)
    for model_class in (AutoModelForSequenceClassification, AutoModel):
        model, stock = twins(model_class.from_config(config))
        assert computed_by(model, functools.partial(assert_same_call, model, stock, batch)) < sum(map(len, ROWS))


@pytest.mark.parametrize("is_patched_first", [False, True])
def test_lora_under_checkpointing_with_the_adapter_on_and_off(is_patched_first):
    def adapted(model):
        torch.manual_seed(1)
        model.gradient_checkpointing_enable({"use_reentrant": False})
        return get_peft_model(model, LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False)).train()

    model, stock, batch = tiny_model("llama"), adapted(tiny_model("llama")), pad(ROWS, "left", has_labels=True)
    if is_patched_first:
        patch_model(model)
    model = adapted(model)
    patch_model(model)
    assert computed_by(model, lambda: assert_same_call(model, stock, batch)) < sum(map(len, ROWS))
    with model.disable_adapter(), stock.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(model(**batch).loss, stock(**batch).loss)


@pytest.mark.skipif(not transformers.Gemma2Model._supports_sdpa, reason="This version refuses SDPA with a softcap.")
def test_a_softcap_that_the_stock_attention_ignores_is_ignored():
    model = tiny_model("gemma2")
    model.config._attn_implementation = "sdpa"
    model, stock = twins(model)
    assert computed_by(model, lambda: assert_same_call(model, stock, pad(ROWS, "left"))) < sum(map(len, ROWS))


@pytest.mark.skipif(not IS_V5, reason="transformers 4 embeds the tokens of such a model outside its decoder.")
def test_a_vision_language_model_shares_text_and_not_images(caplog):
    model, stock = twins(build("gemma3", mm_tokens_per_image=4, image_token_index=9))
    batch = pad(ROWS, "left")
    batch["token_type_ids"] = torch.zeros_like(batch["input_ids"])
    assert computed_by(model, lambda: assert_same_call(model, stock, batch)) < sum(map(len, ROWS))
    input_ids = torch.tensor([[9] * 4 + PREFIX] * 2)
    images = {"pixel_values": torch.randn(2, 3, 28, 28), "token_type_ids": (input_ids == 9).long()}
    assert torch.equal(model(input_ids, **images).logits, stock(input_ids, **images).logits)
    assert "since it has `pixel_values`" in caplog.text


def causal_mask(batch):
    rows, width = batch["input_ids"].shape
    return torch.full((width, width), -1e9).triu(1).expand(rows, 1, -1, -1)


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda batch: {"inputs_embeds": torch.ones(*batch.pop("input_ids").shape, 32)}, "it has `inputs_embeds`"),
        (lambda batch: {"attention_mask": causal_mask(batch)}, "its `attention_mask` does not have the shape"),
        (lambda batch: {"output_attentions": True}, "it asks for the attention weights"),
        (lambda batch: {"labels": batch["input_ids"]}, "it has labels that are predicted from padding"),
        (lambda batch: {"attention_mask": None, "position_ids": 2 * torch.arange(20)[None]}, "it has no `attention"),
    ],
)
def test_a_call_that_cannot_be_shared_passes_through_with_one_warning(change, reason, caplog):
    model, stock = shared_twins("llama")
    batch = pad(ROWS, "right")
    batch |= change(batch)
    for _ in range(2):
        assert torch.equal(model(**batch).logits, stock(**batch).logits)
    assert caplog.text.count(f"since {reason}") == 1


def test_a_classifier_that_would_read_padding_passes_through(caplog):
    model, stock = twins(AutoModelForSequenceClassification.from_config(tiny_model("llama", pad_token_id=3).config))
    assert torch.equal(model(**pad(ROWS, "right")).logits, stock(**pad(ROWS, "right")).logits)
    assert "the classifier reads a token that the mask hides" in caplog.text


def test_generation_passes_through_and_a_cache_that_was_not_asked_for_is_not_lost_in_silence(caplog):
    model, stock = shared_twins("llama")
    batch, options = pad(ROWS, "left"), {"max_new_tokens": 4, "do_sample": False}
    assert torch.equal(model.generate(**batch, **options), stock.generate(**batch, **options))
    assert model(**batch, use_cache=True).past_key_values.get_seq_length() == 20
    assert "padded" not in caplog.text
    with pytest.raises(PadlessError, match="Give that call `use_cache=True`"):
        model(batch["input_ids"][:, -1:], past_key_values=model(**batch).past_key_values)


def test_dropout_stops_sharing_in_training_and_says_what_that_costs(caplog):
    model, batch = tiny_model("llama", attention_dropout=0.1), pad(ROWS, "right")
    patch_model(model)
    assert computed_by(model.train(), lambda: model(**batch)) == sum(map(len, ROWS))
    assert "each sequence draws its own dropout" in caplog.text
    assert computed_by(model.eval(), lambda: model(**batch)) < sum(map(len, ROWS))
    patch_model(model, "always")
    assert computed_by(model.train(), lambda: model(**batch)) < sum(map(len, ROWS))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_a_patched_model_of_its_own(duplicate):
    model, stock = twins(tiny_model("llama"))
    batch = pad(ROWS, "right")
    model(**batch)
    other = duplicate(model)
    with torch.no_grad():
        model.model.norm.weight.mul_(2)
    unpatch_model(model)
    assert computed_by(other, lambda: assert_same_call(other, stock, batch)) < sum(map(len, ROWS))


def test_the_model_stays_what_it_was_and_unpatching_leaves_no_trace(tmp_path):
    def attributes():
        owners = [model.config, *model.modules()]
        return [
            {name: copy.copy(value) if "hooks" in name else id(value) for name, value in vars(owner).items()}
            for owner in owners
        ]

    model, batch = tiny_model("llama"), pad(ROWS, "right")
    model(**batch)
    before, signature, keys = attributes(), inspect.signature(model.forward), list(model.state_dict())
    assert patch_model(model) is patch_model(model)
    model(**batch).logits.sum().backward()
    assert (inspect.signature(model.forward), list(model.state_dict())) == (signature, keys)
    unpatch_model(model)
    assert attributes() == before
    patch_model(model)
    model.save_pretrained(tmp_path)
    assert "padless" not in (tmp_path / "config.json").read_text()


def test_accelerate_can_wrap_and_unwrap_a_patched_forward(monkeypatch):
    monkeypatch.delenv("LOCAL_RANK", raising=False)  # Composer leaves it behind, and accelerate would add DDP.
    model, stock = twins(tiny_model("llama"))
    try:
        accelerator = Accelerator(cpu=True, mixed_precision="bf16")
        model = accelerator.prepare(model)
        assert "labels" in inspect.signature(model.forward).parameters
        model = copy.deepcopy(accelerator.unwrap_model(model, keep_fp32_wrapper=False))
    finally:
        accelerator.state._reset_state(reset_partial_state=True)
    assert computed_by(model, lambda: assert_same_call(model, stock, pad(ROWS, "left"))) < sum(map(len, ROWS))


def leaking_model():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda _, given, output: output + output.mean(1, keepdim=True))
    return model


def test_a_model_that_leaks_is_refused_at_every_call():
    model = leaking_model()
    patch_model(model)
    for _ in range(2):
        with pytest.raises(PadlessError, match=r"LlamaForCausalLM cannot run without its padding: .*leaks"):
            model(**pad(ROWS, "right"))


def test_a_flat_model_checks_a_patched_model_against_the_stock_one():
    model, stock = twins(tiny_model("llama"))
    assert_same_as_alone(FlatModel(model), stock, RELATED)
    assert patch_of(model).counts.padded == 0


def test_what_is_no_decoder_of_transformers_is_refused_at_once():
    with pytest.raises(PadlessError, match="not Linear"):
        patch_model(torch.nn.Linear(1, 1))
    with pytest.raises(PadlessError, match="has an encoder"):
        patch_model(transformers.T5Model(transformers.T5Config(d_model=8, d_ff=8, num_layers=1, vocab_size=8)))
    with pytest.raises(PadlessError, match="`share_prefixes` is true, false or always"):
        patch_model(tiny_model("llama"), "yes")
