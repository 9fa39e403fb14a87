"""Set-ups that are common on GPUs give the stock model's loss and gradient. Each runs on a stand-in, on the CPU."""

import copy
import pickle
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import distributed, nn
from torch.nn import functional
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from helpers import pairs, write_rows
from padless import FlatDPO, FlatModel, PadlessError, Steps
from padless.model.attention import attend
from padless.model.attention.by_node import ByNode, FusedOnCpu
from padless.model.precision import rounding_step, without_tf32
from padless.model.scores import sum_by_sequence
from padless.verify import kernels as verify_kernels
from tiny_models import RELATED, assert_same_as_alone, flat_batch, gradient, loss_alone, tiny_model, with_reference

aten = torch.ops.aten
CPU, CUDA, SECOND = torch.device("cpu"), torch.device("cuda"), torch.device("meta")
SHARED_TOKENS = 44  # What `RELATED` takes as a tree.


def assert_close_to_alone(model, reference, loss_tolerance, gradient_tolerance):
    output, expected = FlatModel(model).train()(flat_batch(RELATED)), loss_alone(reference, RELATED)
    output.loss.backward()
    expected.backward()
    assert abs(output.loss - expected) < loss_tolerance * expected
    assert (gradient(model) - gradient(reference)).norm() < gradient_tolerance * gradient(reference).norm()
    assert output.computed_tokens == SHARED_TOKENS
    return output


def turn_layers_into(layer_class, module):
    for layer in module.modules():
        if type(layer) is nn.Linear:
            layer.__class__ = layer_class


def mean_of_sequences(scores):
    return -scores.sequence_logprobs.sum() / scores.step_targets


@pytest.fixture
def tf32():
    """Switches TF32 on as `tf32=True` of transformers does."""
    is_new = hasattr(torch.backends, "fp32_precision")
    owner, name = (torch.backends, "fp32_precision") if is_new else (torch.backends.cuda.matmul, "allow_tf32")
    original = getattr(owner, name)
    setattr(owner, name, "tf32" if is_new else True)
    yield
    setattr(owner, name, original)


def step_on_cuda():
    return rounding_step(nn.Linear(1, 1), CUDA, torch.float32)


@pytest.mark.usefixtures("tf32")
def test_tf32_is_counted_and_can_be_switched_off():
    assert step_on_cuda() == torch.finfo(torch.float16).eps
    with without_tf32(CUDA):
        assert step_on_cuda() == torch.finfo(torch.float32).eps
    assert step_on_cuda() == torch.finfo(torch.float16).eps
    if hasattr(torch.backends, "fp32_precision"):
        torch.backends.fp32_precision = "ieee"
        assert step_on_cuda() == torch.finfo(torch.float32).eps


class RoundsProductsLikeTf32(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        is_on = torch.backends.mkldnn.matmul.fp32_precision == "tf32"
        if is_on and function in (aten.mm.default, aten.bmm.default) and args[0].dtype == torch.float32:
            args = [((matrix.view(torch.int32) + 0x1000) & ~0x1FFF).view(torch.float32) for matrix in args]
        return function(*args, **kwargs or {})


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="this torch has no TF32 setting for the CPU")
@pytest.mark.usefixtures("tf32")
def test_under_tf32_a_model_trains_and_verify_passes(monkeypatch):
    cases = verify_kernels._cases(CPU)[:1]
    monkeypatch.setattr(verify_kernels, "_cases", lambda device: cases)
    with RoundsProductsLikeTf32():
        assert_close_to_alone(*with_reference("llama"), 1e-3, 1e-2)
        assert {result[1] for result in verify_kernels.check_kernels(CPU)} == {"ok"}


class Linear4bit(nn.Linear):
    """Computes as the layer of bitsandbytes does: in its own type, whatever the type of its input."""

    compute_dtype = torch.bfloat16

    def forward(self, hidden):
        return functional.linear(hidden.to(self.compute_dtype), self.weight.to(self.compute_dtype)).to(hidden.dtype)


@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
def test_qlora_keeps_sharing_and_the_chunked_loss_and_a_leak_is_still_refused(architecture, caplog):
    peft = pytest.importorskip("peft")
    base = tiny_model(architecture)
    turn_layers_into(Linear4bit, base.model)
    model = peft.get_peft_model(base, peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False))
    assert assert_close_to_alone(model, copy.deepcopy(model), 2e-3, 5e-2).logits is None
    assert "own attention" not in caplog.text
    base.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + output.roll(5, 1))
    with pytest.raises(PadlessError, match="collator: padded"):
        FlatModel(model)(flat_batch(RELATED))


class Fp8Linear(nn.Linear):
    """Rounds its input to FP8 with one scale for the whole tensor, as torchao's layer does."""

    __module__ = "torchao.float8.float8_linear"

    def forward(self, hidden):
        self.token_counts.append(hidden.shape[1])
        scale = 448 / hidden.detach().abs().max()
        rounded = (hidden.detach() * scale).to(torch.float8_e4m3fn).float() / scale
        return super().forward(hidden + (rounded - hidden.detach()))


@pytest.mark.parametrize("includes_head", [False, True])
def test_fp8_is_off_in_the_check_and_on_in_training(monkeypatch, includes_head):
    token_counts = []
    monkeypatch.setattr(Fp8Linear, "token_counts", token_counts, raising=False)
    model, reference = with_reference("llama", initializer_range=0.05)
    for converted in (model, reference):
        turn_layers_into(Fp8Linear, converted if includes_head else converted.model)
    assert_close_to_alone(model, reference, 2e-3, 0.1)
    token_counts.clear()
    FlatModel(model)(flat_batch(RELATED))
    assert len(token_counts) == 14 + includes_head
    assert all(count % 16 == 0 for count in token_counts)
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output + output.roll(5, 1))
    with pytest.raises(PadlessError, match="collator: padded"):
        FlatModel(model)(flat_batch(RELATED))


def test_transformer_engines_fp8_is_off_in_the_check(monkeypatch):
    def fp8_autocast(enabled):
        return torch.autocast("cpu", enabled=enabled)  # Autocast stands in for FP8's own switch.

    monkeypatch.setitem(sys.modules, "transformer_engine.pytorch", SimpleNamespace(fp8_autocast=fp8_autocast))
    model, switches = tiny_model("llama"), []
    model.model.norm.register_forward_hook(lambda *_: switches.append(torch.is_autocast_enabled("cpu")))
    with fp8_autocast(enabled=True):
        FlatModel(model)(flat_batch(RELATED))
    assert switches[-1]
    assert not any(switches[:-1])


class OnSecondDevice(torch.Tensor):
    """A tensor with real values that says it is on another device."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, content):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, content.shape, content.stride(), content.storage_offset(), dtype=content.dtype, device=SECOND
        )
        tensor.content = content
        return tensor

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        raise AssertionError("`TwoDevices` is not active.")


class TwoDevices(TorchDispatchMode):
    """Makes the meta device compute, and refuses an operator whose tensors are on both devices, as CUDA does."""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        devices = {tensor.device for tensor in tensors if tensor.ndim or tensor.device == SECOND}
        if len(devices) > 1 and function is not aten.copy_.default:
            raise RuntimeError(f"Expected all tensors to be on the same device in {function}")
        is_on_second = kwargs.get("device") == SECOND if kwargs.get("device") else SECOND in devices
        if kwargs.get("device"):
            kwargs["device"] = CPU
        plain_args, kwargs = tree_map_only(OnSecondDevice, lambda tensor: tensor.content, (args, kwargs))
        result = function(*plain_args, **kwargs)
        if function._schema.is_mutable:
            return args[0]
        return tree_map_only(torch.Tensor, OnSecondDevice, result) if is_on_second else result


def move_to_second_device(module):
    hooks = pytest.importorskip("accelerate.hooks")
    for part in module.modules():
        for name, weight in list(part.named_parameters(recurse=False)):
            setattr(part, name, nn.Parameter(weight.detach().to(SECOND)))
    hook = hooks.AlignDevicesHook()
    hooks.add_hook_to_module(module, hook)
    hook.execution_device = SECOND  # Set only now, since accelerate would make real meta tensors of the weights.


@pytest.mark.parametrize("objective", [None, mean_of_sequences])
@pytest.mark.parametrize(
    ("moved", "is_head_plain"),
    [
        (["model.layers.1", "model.norm", "lm_head"], True),
        (["model.layers.1", "model.norm", "lm_head"], False),
        (["model.layers.1", "model.norm"], True),  # A head that is tied to the embeddings stays with them.
        (["model.layers.1", "model.norm"], False),
    ],
)
def test_a_device_map_over_two_devices(moved, is_head_plain, objective, caplog):
    hooks = pytest.importorskip("accelerate.hooks")

    class OtherLinear(nn.Linear):
        def forward(self, hidden):
            return super().forward(hidden)

    model, reference = with_reference("llama")
    if not is_head_plain:
        model.lm_head.__class__ = OtherLinear
    expected = loss_alone(reference, RELATED)
    expected.backward()
    with TwoDevices():
        hooks.add_hook_to_module(model, hooks.AlignDevicesHook(io_same_device=True))
        hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook(CPU))
        for name in moved:
            move_to_second_device(model.get_submodule(name))
        model.hf_device_map = dict.fromkeys(moved, 1)
        output = FlatModel(model, objective=objective).train()(flat_batch(RELATED))
        output.loss.backward()
        gradients = torch.cat([weight.grad.to(CPU).flatten() for weight in model.parameters()])
    torch.testing.assert_close(output.loss, expected)
    assert (gradients - gradient(reference)).norm() < 1e-4 * gradients.norm()
    assert (output.computed_tokens, output.logits is None) == (SHARED_TOKENS, is_head_plain)
    assert output.target_losses.device == CPU
    assert "attention kernel" not in caplog.text  # None has failed the check.


def test_a_device_map_reaches_layers_that_run_on_each_sequence():
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
    model, reference = with_reference("falcon", **sizes, multi_query=False)
    with TwoDevices():
        move_to_second_device(model.transformer.h[1])
        move_to_second_device(model.transformer.ln_f)
        hooks = pytest.importorskip("accelerate.hooks")
        hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook(CPU))
        loss = FlatModel(model)(flat_batch(RELATED)).loss
    torch.testing.assert_close(loss, loss_alone(reference, RELATED))


def test_a_head_that_accelerate_has_offloaded_is_called_through_its_hook():
    hooks = pytest.importorskip("accelerate.hooks")
    model, reference = with_reference("llama")
    for frozen in (model, reference):
        frozen.lm_head.requires_grad_(False)
    hooks.add_hook_to_module(model.lm_head, hooks.AlignDevicesHook(CPU, offload=True))
    assert assert_same_as_alone(FlatModel(model), reference, RELATED).computed_tokens == SHARED_TOKENS


def train_with_parallel_head(rank, world_size, store_path):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    has_group = distributed.is_initialized()  # Composer leaves a group of one rank behind.
    if not has_group:
        distributed.init_process_group("gloo", f"file://{store_path}", rank=rank, world_size=world_size)
    try:
        mesh = init_device_mesh("cpu", (world_size,))
        styles = [
            ColwiseParallel(output_layouts=Replicate()),
            ColwiseParallel(use_local_output=False),
            RowwiseParallel(input_layouts=Replicate()),
        ]
        for style in styles:
            model, reference = with_reference("llama")
            parallelize_module(model, mesh, {"lm_head": style})
            output, expected = FlatModel(model).train()(flat_batch(RELATED)), loss_alone(reference, RELATED)
            output.loss.backward()
            expected.backward()
            torch.testing.assert_close(output.loss, expected)
            torch.testing.assert_close(gradient(model.model), gradient(reference.model))
            torch.testing.assert_close(model.lm_head.weight.grad.full_tensor(), reference.lm_head.weight.grad)
            assert output.computed_tokens == SHARED_TOKENS
        if world_size > 1:
            model = parallelize_module(tiny_model("llama"), mesh, {"lm_head": ColwiseParallel()})
            with pytest.raises(PadlessError, match=r"only 256 tokens.*output_layouts=Replicate"):
                FlatModel(model)(flat_batch(RELATED))
    finally:
        if not has_group:
            distributed.destroy_process_group()


def test_a_tensor_parallel_head(tmp_path, caplog):
    train_with_parallel_head(0, 1, tmp_path / "store")
    assert "the model's head is tensor-parallel" in caplog.text


@pytest.mark.slow
@pytest.mark.once
def test_a_tensor_parallel_head_on_two_ranks(tmp_path):
    torch.multiprocessing.spawn(train_with_parallel_head, (2, tmp_path / "store"), nprocs=2)


class RefusesFloat64(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if any(getattr(leaf, "dtype", None) == torch.float64 for leaf in tree_leaves((args, result))):
            raise TypeError("The MPS framework does not support float64.")
        return result


@pytest.mark.parametrize("objective", [None, mean_of_sequences])
def test_nothing_is_computed_in_float64(monkeypatch, objective):
    monkeypatch.setattr(attend, "KERNELS", [ByNode()])  # It is the only kernel for MPS.
    model, reference = with_reference("llama")
    with RefusesFloat64():
        output = assert_same_as_alone(FlatModel(model, objective=objective), reference, RELATED)
    assert output.computed_tokens == SHARED_TOKENS


def test_dpo_computes_nothing_in_float64(numbers):
    rows = [{"prompt": row["prompt"], "chosen": row["response"], "rejected": "7 7"} for row in pairs(4)]
    steps = Steps("preference", numbers, {"path": write_rows("a.jsonl", rows), "max_seq_len": 32}, global_batch_size=4)
    model = FlatDPO(tiny_model("llama"))
    ((microbatch,),) = steps
    with RefusesFloat64():
        model.compute_reference(steps)
        loss = model(microbatch).loss
        loss.backward()
    torch.testing.assert_close(loss, torch.tensor(2.0).log())


@pytest.mark.parametrize("scale", [1e-4, 1.0, 8.0])
def test_long_sums_are_as_exact_as_in_float64(scale):
    generator = torch.Generator().manual_seed(0)
    values = (-scale * torch.rand(60_000, generator=generator)).requires_grad_()
    sequence = torch.arange(3).repeat_interleave(20_000)
    with RefusesFloat64():
        sums = sum_by_sequence(values, sequence, 3)
    torch.testing.assert_close(sums, values.double().view(3, -1).sum(1).float(), rtol=2e-7, atol=0)
    assert torch.autograd.grad(sums.sum(), values)[0].eq(1).all()
    assert sum_by_sequence(torch.tensor([-torch.inf, 1.5]), torch.tensor([0, 1]), 2).tolist() == [-torch.inf, 1.5]


class FaultyKernel(FusedOnCpu):
    def __init__(self, fault):
        self.name = self.fault = fault

    def forward(self, call):
        if self.fault == "raises":
            raise TypeError("unexpected keyword")
        output, lse = super().forward(call)
        is_wrong = {
            "output": True,
            "unshared": not call.tree.is_shared,
            "shared": call.tree.is_shared,
            "in the model": call.tree.size == 30,  # The size of the start-up check's own row.
        }.get(self.fault)
        return (output.roll(1, 0) if is_wrong else output), lse

    def backward(self, *arguments):
        return [part * (2 if self.fault == "gradient" else 1) for part in super().backward(*arguments)]


class CountingKernel(FusedOnCpu):
    calls = 0

    def forward(self, call):
        self.calls += 1
        return super().forward(call)


@pytest.mark.parametrize(
    "faults", [["raises"], ["output"], ["gradient"], ["unshared"], ["shared"], ["in the model"], ["raises", "output"]]
)
def test_a_faulty_kernel_gives_way_to_the_next(monkeypatch, caplog, faults):
    sound = CountingKernel()
    monkeypatch.setattr(attend, "KERNELS", [*map(FaultyKernel, faults), sound, ByNode()])
    model, reference = with_reference("llama")
    wrapped = FlatModel(model)
    assert assert_same_as_alone(wrapped, reference, RELATED).computed_tokens == SHARED_TOKENS
    assert all(f"the attention kernel `{fault}`" in caplog.text for fault in faults)
    assert "own attention" not in caplog.text
    assert pickle.loads(pickle.dumps(wrapped.scorer.abilities)).faulty_kernels == set(faults)
    sound.calls = 0
    wrapped(flat_batch(RELATED))
    assert sound.calls == 2


def test_without_a_sound_kernel_the_models_own_attention_is_used(monkeypatch, caplog):
    monkeypatch.setattr(attend, "KERNELS", [FaultyKernel("raises"), FaultyKernel("gradient")])
    model, reference = with_reference("llama")
    assert_same_as_alone(FlatModel(model), reference, RELATED)
    assert "layers are run on each sequence" in caplog.text
