"""A program for two ranks: it trains stock and patched twins under DDP and under FSDP2, and fails if they differ."""

import os
from functools import partial

import trl
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import distributed, multiprocessing
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from trainer_helpers import plain_trainer, token_rows, twins
from trl_helpers import dpo, grpo

EVALUATED = {"eval_strategy": "steps", "eval_steps": 2, "per_device_eval_batch_size": 3}


def allow_fsdp_on_cpus():
    """accelerate drops its FSDP plugin where there is no accelerator, though FSDP2 runs on gloo."""
    stock_init = AcceleratorState.__init__

    def init(state, *args, fsdp_plugin=None, **kwargs):
        stock_init(state, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            state.fsdp_plugin = fsdp_plugin
        if getattr(state, "fsdp_plugin", None) is not None:
            state.distributed_type = DistributedType.FSDP

    AcceleratorState.__init__ = init


def compare_under(wrapper, **arguments):
    patched = twins(partial(plain_trainer, **EVALUATED, **arguments), metrics=["loss", "eval_loss"])
    assert isinstance(patched.trainer.model_wrapped, wrapper)
    lengths = [len(prompt + completion) for prompt, completion, _ in token_rows()]
    assert patched.logged("padless/tokens_fed") == [sum(lengths)] * 2  # A step of both ranks is an epoch.
    assert patched.logged("eval_padless/tokens_fed") == [sum(lengths[:6])]
    if distributed.get_rank() == 0:
        patched.trainer.log({"loss": 0.0})  # This must not wait for the other rank.
    for build in (dpo, grpo):
        patched = twins(partial(build, **arguments))
        assert isinstance(patched.trainer.model_wrapped, wrapper)
        assert patched.computed < 0.6 * patched.fed
    print("agreed under", wrapper.__name__, flush=True)


def run_rank(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    distributed.init_process_group("gloo")
    compare_under(DistributedDataParallel)
    allow_fsdp_on_cpus()
    compare_under(FSDPModule, fsdp=True, fsdp_config={"version": 2})
    distributed.barrier()
    distributed.destroy_process_group()


if __name__ == "__main__":
    for name in ("DPOTrainer", "GRPOTrainer"):
        getattr(trl, name)  # Most of the time goes into imports, so they are done once, before the ranks are forked.
    multiprocessing.start_processes(run_rank, nprocs=2, start_method="fork")
