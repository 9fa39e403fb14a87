"""Three SGD steps of a loop of one's own, alone or under torchrun. The arguments are a model's folder and a file."""

import os
import sys

import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless


def train(folder, path, wrapping=None, kind="finetuning", **dataset):
    """The weights, and what they generate."""
    if kind == "preference":  # Each response is preferred to its own prompt.
        dataset.update(chosen_template="{response}", rejected_template="{prompt}")
    wrapper = padless.FlatDPO if kind == "preference" else padless.FlatModel
    wrapped = model = wrapper(AutoModelForCausalLM.from_pretrained(folder)).train()
    if wrapping == "ddp":
        wrapped = torch.nn.parallel.DistributedDataParallel(model)
    elif wrapping == "fsdp2":
        mesh = init_device_mesh("cpu", (distributed.get_world_size(),))
        model.model.gradient_checkpointing_enable()
        for part in (*model.model.model.layers, model):
            fully_shard(part, mesh=mesh, mp_policy=distributed.fsdp.MixedPrecisionPolicy(torch.float32))
    dataset = {"path": path, "max_seq_len": 64, "shuffle": True, **dataset}
    steps = padless.Steps(kind, AutoTokenizer.from_pretrained(folder), dataset, global_batch_size=7, microbatch_size=1)
    if kind == "preference":
        model.compute_reference(steps)
    optimizer = torch.optim.SGD(model.parameters(), 0.3)
    assert len(steps) == 3
    for step in steps:
        for microbatch in step:
            wrapped(microbatch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    weights = get_model_state_dict(wrapped, options=StateDictOptions(full_state_dict=True))
    answer = model.eval().generate(torch.tensor([[5, 6, 7, 8]]), max_new_tokens=6, min_new_tokens=6)
    return torch.cat([weights[name].flatten() for name in sorted(weights)]), answer


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = {(way, lazy): train(*sys.argv[1:], way, lazy=lazy) for way in ("ddp", "fsdp2") for lazy in (False, True)}
    for way in ("ddp", "fsdp2"):
        results[way, "pairs"] = train(*sys.argv[1:], way, "preference", cache_dir=way)
    if os.environ["RANK"] == "0":
        torch.save(results, "results.pt")
    distributed.barrier()
    distributed.destroy_process_group()
