"""What sets the speed on a GPU, counted on meta tensors: launches, gathered keys and bytes."""

import logging
import types

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.loss.loss_utils import ForCausalLMLoss

from padless import FlatModel
from padless.batching.tree import Tree
from padless.model import loss
from padless.model.attention import announcement, attend, varlen
from padless.model.attention.attend import CallSignature, TreeHandle
from padless.model.attention.by_node import MemoryEfficient
from padless.model.attention.options import AttentionOptions
from padless.model.loss import LogitRules, chunked_loss
from tiny_models import RELATED, flat_batch, tiny_model

pytestmark = pytest.mark.quick

aten = torch.ops.aten
VOCABULARY, KEY_HEADS = 50_021, 2


class Costs(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.operators = self.gathered_keys = self.bytes = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result, operator = function(*args, **(kwargs or {})), function.overloadpacket
        self.operators += not function.is_view
        self.launches += operator in (aten._flash_attention_forward, aten._flash_attention_backward)
        if operator is aten.index_select and result.shape[1:] == (KEY_HEADS, 64):
            self.gathered_keys += len(result) / 4  # Keys and values, in each of two passes.
        touches_few = function.is_view or operator in (aten.gather, aten.scatter_add_, aten._unsafe_view)
        read = [args, {name: value for name, value in (kwargs or {}).items() if name != "out"}]
        for tensor in () if touches_few else tree_leaves([read, result]):
            if isinstance(tensor, torch.Tensor) and VOCABULARY in tensor.shape:
                self.bytes += tensor.nbytes
        return result


def attention_costs(tree):
    shapes = [(tree.size, heads, 64) for heads in (4, KEY_HEADS, KEY_HEADS)]
    tensors = [torch.empty(shape, device="meta", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    with Costs() as costs:
        output = attend.attend(*tensors, TreeHandle(tree, varlen.TorchFlash()), AttentionOptions(0.1))
        torch.autograd.grad(output, tensors, torch.empty_like(output))
    return costs


TREES = {
    "nothing shared": (lambda width: Tree([300, 41] * width), 1, 0),
    "a long prefix": (lambda width: Tree([8192 + 32] * width, [0] + [8192] * (width - 1)), 2, 0),
    "groups behind a prefix": (lambda width: Tree([3100] * 8 * width, [0, *([3000] * 7 + [2000]) * width][:-1]), 3, 0),
    "a short prefix": (lambda width: Tree([600] * width, [0] + [50] * (width - 1)), 1, 1.1),
}


@pytest.mark.parametrize("name", TREES)
def test_launches_do_not_grow_with_a_trees_width_and_a_long_prefix_is_not_gathered(name):
    make_tree, launches, most_keys_per_token = TREES[name]
    trees = make_tree(64), make_tree(640)
    narrow, wide = map(attention_costs, trees)
    assert (narrow.launches, wide.launches, wide.operators) == (2 * launches, 2 * launches, narrow.operators)
    for costs, tree in zip((narrow, wide), trees, strict=True):
        # The groups' own prefixes lie apart in the tree, so each is gathered, once.
        assert costs.gathered_keys <= tree.size * (most_keys_per_token or (launches == 3))


def bytes_per_logit(compute_loss, targets):
    hidden, weight = (
        torch.empty(rows, 64, device="meta", dtype=torch.bfloat16, requires_grad=True) for rows in (targets, VOCABULARY)
    )
    with Costs() as costs:
        compute_loss(hidden, weight, torch.empty(targets, device="meta", dtype=torch.long)).backward()
    return costs.bytes / (targets * VOCABULARY)


@pytest.mark.parametrize("targets", [2048, 20_480])
def test_the_loss_moves_fewer_bytes_than_the_stock_one(targets):
    def stock(hidden, weight, labels):
        return ForCausalLMLoss((hidden @ weight.T)[None], labels[None], VOCABULARY)

    def chunked(hidden, weight, labels):
        return chunked_loss(hidden, weight, None, labels, LogitRules()).weighted

    ours, theirs = bytes_per_logit(chunked, targets), bytes_per_logit(stock, targets)
    print(f"{ours:.1f} bytes a logit, against {theirs:.1f}")
    assert ours <= 0.7 * theirs


def test_a_mixed_product_is_used_only_where_it_is_right(monkeypatch):
    has_it = loss._has_mixed_addmm.__wrapped__
    monkeypatch.setattr(loss, "_mixed_addmm", lambda total, left, right: total.add_(left @ right))
    assert has_it(torch.bfloat16, torch.device("cpu"))
    monkeypatch.setattr(loss, "_mixed_addmm", lambda total, left, right: total.copy_(left @ right))
    assert not has_it(torch.bfloat16, torch.device("cpu"))


def test_the_loss_in_bf16_is_that_of_fp32_arithmetic_on_the_same_logits():
    torch.manual_seed(0)
    hidden, weight = (torch.randn(rows, 16).mul(3).bfloat16().requires_grad_() for rows in (40, 300))
    targets = torch.randint(300, (40,))
    expected = torch.nn.functional.cross_entropy((hidden @ weight.T).float(), targets, reduction="none")
    found = chunked_loss(hidden, weight, None, targets, LogitRules())
    assert expected.max() > 110  # Such a target's probability is 0 in fp32.
    torch.testing.assert_close(found.losses, expected)
    gradients = (torch.autograd.grad(total, (hidden, weight)) for total in (found.weighted, expected.sum()))
    torch.testing.assert_close(*gradients, atol=0.05, rtol=0.01)


def test_torchs_own_flash_kernel_comes_first_and_cuda_graphs_leave_the_tree_out():
    assert [type(kernel) for kernel in attend.KERNELS[:2]] == [varlen.TorchFlash, varlen.FlashAttn]
    if hasattr(torch.Tag, "cudagraph_unsafe"):
        for operator in (torch.ops.padless.attend, torch.ops.padless.attend_backward):
            assert torch.Tag.cudagraph_unsafe in operator.default.tags


def test_a_run_says_once_which_kernel_it_has(caplog):
    with caplog.at_level(logging.INFO, "padless"):
        for architecture in ("llama", "llama", "gemma2"):
            FlatModel(tiny_model(architecture))(flat_batch(RELATED))
    records = [record for record in caplog.records if "kernel" in record.getMessage()]
    assert [(record.levelname, record.getMessage().partition(", since ")[2][:60]) for record in records] == [
        ("INFO", ""),
        ("WARNING", "torch's fused kernel for the CPU does not have a softcap. On"),
    ]
    assert caplog.text.count("Attention runs on the kernel `fused on CPU`") == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dtype": torch.float32}, "do not take fp32. Train under bf16 autocast"),
        ({"capability": (7, 5)}, "need a GPU from Ampere on"),
        ({"cuda": None}, "only on NVIDIA's GPUs"),
        ({"capability": (8, 9), "size": 208}, "heads of 208 channels. An A100 or H100 does"),
        ({"softcap": 30.0}, "does not have a softcap. Install flash-attn 2"),
        ({"faults": {"flash": "it is 50% off"}}, "it is 50% off. `python -m padless.verify`"),
        ({"kernel": varlen.TorchFlash()}, "Attention runs on the kernel `torch's flash`."),
    ],
)
def test_on_a_gpu_a_slow_kernel_comes_with_its_cause_and_remedy(monkeypatch, caplog, changes, message):
    usual = {"dtype": torch.bfloat16, "capability": (9, 0), "cuda": "12", "size": 64, "softcap": None, "faults": {}}
    given = types.SimpleNamespace(**{**usual, "kernel": MemoryEfficient(), **changes})
    query = types.SimpleNamespace(is_cuda=True, device=None, dtype=given.dtype, shape=(0, 4, given.size))
    monkeypatch.setattr(torch.version, "cuda", given.cuda)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: given.capability)
    monkeypatch.setattr(announcement, "torch", types.SimpleNamespace(empty=lambda *_, **__: query))
    call = CallSignature(given.kernel, 4, 2, given.size, given.dtype, torch.device("cuda"), None, None, given.softcap)
    announcement.announce_kernels({call: AttentionOptions(0.1, softcap=given.softcap)}, given.faults)
    assert message in caplog.text
