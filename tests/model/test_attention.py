"""The kernels against attention on each sequence alone. CUDA's run on meta tensors, and on stand-ins on the CPU."""

import sys
import types
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode

from padless import FlatModel
from padless.batching.tree import Tree
from padless.model.attention import launches, varlen
from padless.model.attention.attend import TreeHandle, attend
from padless.model.attention.by_node import ByNode, FusedOnCpu, MemoryEfficient
from padless.model.attention.options import AttentionOptions
from padless.model.attention.reference import kernel_error
from padless.model.attention.varlen import FlashAttn, TorchFlash
from padless.verify.kernels import check_kernels
from tiny_models import ARCHITECTURES, RELATED, flat_batch, gradient, loss_alone, with_reference

pytestmark = pytest.mark.quick

aten = torch.ops.aten
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
SHAPE = {"heads": 4, "key_heads": 2, "size": 8, "dtype": torch.float32, "device": torch.device("cpu")}
SHARED = Tree([40, 70, 70, 45, 9], [0, 40, 70, 13, 0])


@st.composite
def trees(draw):
    lengths, common = [draw(st.integers(2, 30))], [0]
    for _ in range(draw(st.integers(0, 6))):
        common.append(draw(st.integers(0, lengths[-1])))
        lengths.append(max(1, common[-1] + draw(st.integers(0, 20))))
    return Tree(lengths, common)


def flash_weights(query, key, bounds, scale, window, is_causal, softcap=0, slopes=None):
    """The scores of a variable-length flash kernel: causal from the bottom right, within each pair of runs."""
    scores = torch.einsum("qhd,khd->hqk", query, key.repeat_interleave(query.shape[1] // key.shape[1], 1)) * scale
    scores = softcap * torch.tanh(scores / softcap) if softcap else scores
    distance = torch.full(scores.shape[1:], -1)
    assert bounds[0].dtype == bounds[1].dtype == torch.int32
    runs = zip(pairwise(bounds[0].tolist()), pairwise(bounds[1].tolist()), strict=True)
    for (query_start, query_end), (key_start, key_end) in runs:
        query_count, key_count = query_end - query_start, key_end - key_start
        assert query_count <= bounds[2] and key_count <= bounds[3]
        query_positions = torch.arange(key_count - query_count, key_count)[:, None]
        distance[query_start:query_end, key_start:key_end] = (query_positions - torch.arange(key_count)) * is_causal
    assert is_causal or (window < 0 and slopes is None)
    scores = scores if slopes is None else scores - slopes[:, None, None] * distance
    return scores.masked_fill((distance < 0) | (distance > (window if window >= 0 else 1 << 30)), -torch.inf)


def flash_forward(query, key, value, *bounds, scale, window, **extras):
    scores = flash_weights(query, key, bounds, scale, window, **extras)
    values = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1), values), scores.logsumexp(-1)


def flash_backward(grad, query, key, value, output, lse, *bounds, scale, window, **extras):
    """As the kernel does, it trusts the output and the log-sum-exp that it is given."""
    assert lse.is_contiguous()

    def surrogate(query, key, value):
        weights = (flash_weights(query, key, bounds, scale, window, **extras) - lse[..., None]).exp()
        values = value.repeat_interleave(query.shape[1] // key.shape[1], 1)
        return (weights * (torch.einsum("qhd,khd->hqk", grad, values) - (grad * output).sum(-1).T[..., None])).sum()

    with torch.enable_grad():
        inputs = [tensor.detach().requires_grad_() for tensor in (query, key, value)]
        return torch.autograd.grad(surrogate(*inputs), inputs)


def stand_in_for_torchs_operators():
    def forward(*args, scale, window_size_left=-1, window_size_right=0):
        assert args[7::2] == (0.0, False)
        return *flash_forward(*args[:7], scale=scale, window=window_size_left, is_causal=args[8]), None, None, None

    def backward(*args, scale, window_size_left=-1, window_size_right=0):
        assert args[10] == 0.0
        return flash_backward(*args[:10], scale=scale, window=window_size_left, is_causal=args[11])

    return types.SimpleNamespace(_flash_attention_forward=forward, _flash_attention_backward=backward)


def stand_in_for_flash_attn():
    def as_keywords(dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap, alibi_slopes):
        extras = {"softcap": softcap, "slopes": alibi_slopes}
        return {"scale": softmax_scale, "window": window_size_left, "is_causal": causal, **extras}

    def forward(*args, **options):
        return *flash_forward(*args, **as_keywords(**options)), None, None

    def backward(*args, deterministic, rng_state, **options):
        gradients = flash_backward(*args[:6], *args[9:], **as_keywords(**options))
        for buffer, result in zip(args[6:9], gradients, strict=True):
            buffer.copy_(result)

    return types.SimpleNamespace(_flash_attn_varlen_forward=forward, _flash_attn_varlen_backward=backward)


@pytest.mark.parametrize("kernel", [FusedOnCpu(), ByNode(), TorchFlash(), FlashAttn()], ids=lambda kernel: kernel.name)
@given(
    tree=trees(), reach=st.sampled_from([{}, {"window": 5}, {"chunk": 7}]), extras=st.booleans(), sinks=st.booleans()
)
def test_a_kernel_gives_the_output_and_gradients_of_each_sequence_alone(kernel, tree, reach, extras, sinks):
    options = AttentionOptions(0.4, **reach)
    if extras and type(kernel) is not TorchFlash:
        options = options._replace(softcap=1.5, slopes=torch.tensor([0.5, 0.3, 0.2, 0.1]) if sinks else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen, "aten", stand_in_for_torchs_operators())
        patch.setattr(varlen, "flash_attn_interface", stand_in_for_flash_attn)
        patch.setattr(launches, "_LEAST_KEYS_AT_ONCE", 1)
        patch.setattr(launches, "_KEYS_PER_TOKEN", 1)
        patch.setattr("padless.model.attention.by_node._TILE_QUERIES", 8)
        patch.setattr("padless.model.attention.by_node._TILE_KEYS", 6)
        assert kernel_error(tree, options, **SHAPE, has_sinks=sinks, kernel=kernel) < 1e-5


def test_the_backward_pass_draws_the_dropout_of_the_forward_pass():
    def attention(*tensors):
        torch.manual_seed(0)
        return attend(*tensors, TreeHandle(Tree([5, 7], [0, 3])), AttentionOptions(0.4, dropout=0.3))

    tensors = [torch.randn(9, heads, 8, dtype=torch.float64, requires_grad=True) for heads in (2, 1, 1)]
    assert torch.autograd.gradcheck(attention, tensors)
    assert not torch.allclose(
        attention(*tensors), attend(*tensors, TreeHandle(Tree([5, 7], [0, 3])), AttentionOptions(0.4))
    )


class Operators(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.calls.append((function.overloadpacket, args, kwargs))
        return function(*args, **(kwargs or {}))

    def of(self, operator):
        return [call[1:] for call in self.calls if call[0] is operator]


def run_on_meta(kernel, tree, options):
    tensors = [
        torch.empty(tree.size, heads, 64, device="meta", dtype=torch.bfloat16, requires_grad=True)
        for heads in (4, 2, 2)
    ]
    with Operators() as operators:
        output = attend(*tensors, TreeHandle(tree, kernel), options)
        gradients = torch.autograd.grad(output, tensors, torch.empty_like(output))
    assert [(tensor.shape, tensor.dtype) for tensor in (output, *gradients)] == [
        (tensor.shape, tensor.dtype) for tensor in (tensors[0], *tensors)
    ]
    return operators


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("tree", [Tree([70, 1, 200]), SHARED])
def test_the_calls_to_torchs_flash_kernel_fit_its_schema(tree, dropout):
    operators = run_on_meta(TorchFlash(), tree, AttentionOptions(0.1, dropout, window=17))
    ((_, keywords),) = operators.of(aten._flash_attention_backward)
    assert keywords == {"scale": 0.1, "window_size_left": 16, "window_size_right": 0}
    sum_dtypes = {accumulator.dtype for (accumulator, *_), _ in operators.of(aten.index_add_)}
    assert sum_dtypes == ({torch.float32} if tree.is_shared else set())


def test_the_calls_to_the_memory_efficient_kernel_fit_its_schema():
    operators = run_on_meta(MemoryEfficient(), SHARED, AttentionOptions(0.1))
    assert len(operators.of(aten._scaled_dot_product_efficient_attention_backward)) == len(SHARED.nodes) == 5


def test_a_flash_attn_without_a_version_or_the_calls_of_release_2_is_passed_over(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn", types.ModuleType("flash_attn"))
    assert varlen.flash_attn_interface.__wrapped__() is None


@needs_gpu
def test_every_kernel_of_the_gpu_matches():
    assert [result for result in check_kernels(torch.device("cuda")) if result.has_failed] == []


@needs_gpu
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_model_in_mixed_precision_is_close_to_its_examples_alone(architecture):
    model, reference = with_reference(architecture, initializer_range=0.05)
    with torch.autocast("cuda", torch.bfloat16):
        loss = FlatModel(model).cuda().train()(flat_batch(RELATED)).loss
    loss.backward()
    loss_alone(reference, RELATED).backward()
    assert (gradient(model).cpu() - gradient(reference)).norm() < 0.1 * gradient(reference).norm()
