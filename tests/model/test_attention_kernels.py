"""The CUDA kernels against attention by sequence."""

import types

import pytest
import torch

from padless import CausalLM
from padless.model import attention
from padless.model.attention import Layout, Rules
from tiny_models import ARCHITECTURES, RELATED, flat_batch, gradient, loss_alone, with_reference

needs_gpu = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0), reason="needs a GPU from Ampere on"
)
QUERIES, KEYS = [70, 1, 200, 33], [70, 90, 200, 300]


def inputs(device, dtype):
    torch.manual_seed(0)
    shapes = [(sum(QUERIES), 4, 64), (sum(KEYS), 2, 64), (sum(KEYS), 2, 64)]
    return [torch.randn(shape).to(device, dtype).requires_grad_() for shape in shapes]


@needs_gpu
@pytest.mark.parametrize(
    ("kernel", "rules"),
    [
        ("with_torch_kernel", Rules(0.1)),
        ("with_torch_kernel", Rules(0.1, window=17)),
        ("with_flash_attn", Rules(0.1, window=17)),
        ("with_flash_attn", Rules(0.1, softcap=2.0)),
    ],
)
def test_a_kernel_matches_attention_by_sequence(kernel, rules):
    if kernel == "with_flash_attn":
        pytest.importorskip("flash_attn")
    results = []
    for function, dtype in ((getattr(attention, kernel), torch.float16), (attention.by_sequence, torch.float32)):
        tensors = inputs("cuda", dtype)
        output = function(*tensors, Layout(QUERIES, KEYS, None, torch.device("cuda")), rules)
        results.append([each.float() for each in (output, *torch.autograd.grad(output.square().sum(), tensors))])
    torch.testing.assert_close(*results, atol=0.03, rtol=0.03)


@needs_gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_in_mixed_precision_is_close_to_its_examples_alone(architecture):
    model, reference = with_reference(architecture, initializer_range=0.05)
    batch = {key: value.cuda() if torch.is_tensor(value) else value for key, value in flat_batch(RELATED).items()}
    with torch.autocast("cuda", torch.bfloat16):
        loss = CausalLM(model).cuda().train()(batch).loss
    loss.backward()
    loss_alone(reference, RELATED).backward()
    assert (gradient(model).cpu() - gradient(reference)).norm() < 0.1 * gradient(reference).norm()


def test_the_call_to_torchs_kernel_fits_its_schema_and_has_a_backward_pass():
    tensors = inputs("meta", torch.float16)
    output = attention.with_torch_kernel(
        *tensors, Layout(QUERIES, KEYS, None, torch.device("meta")), Rules(0.1, window=17)
    )
    assert output.shape == tensors[0].shape
    assert (output.grad_fn._saved_window_size_left, output.grad_fn._saved_is_causal) == (16, True)


def test_flash_attn_is_told_the_keys_before_a_query_and_both_sets_of_bounds(monkeypatch):
    echo = types.SimpleNamespace(flash_attn_varlen_func=lambda *given, **named: (given, named))
    monkeypatch.setattr(attention, "_flash_attn", lambda: echo)
    layout = Layout(QUERIES, KEYS, None, torch.device("cpu"))
    given, named = attention.with_flash_attn(*inputs("cpu", torch.float16), layout, Rules(0.1, window=17))
    assert [each.tolist() for each in given[3:5]] == [[0, 70, 71, 271, 304], [0, 70, 160, 360, 660]]
    assert (given[5:], named["window_size"], named["causal"]) == ((200, 300), (16, 0), True)
