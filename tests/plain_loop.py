"""Three SGD steps of a loop of one's own, alone or under torchrun. The arguments are a model's folder and a file."""

import os
import sys
from pathlib import Path

import numpy as np
import torch
from torch import distributed
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import AutoModelForCausalLM, AutoTokenizer

import padless
from padless.objectives.table import ENTRY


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


def reference_log_probs(folder, path, is_sharded=False):
    """What an untrained model caches, where each rank has all the pairs and FSDP2 rounds what the root returns."""
    model = padless.FlatDPO(AutoModelForCausalLM.from_pretrained(folder))
    if is_sharded:
        policy = distributed.fsdp.MixedPrecisionPolicy(output_dtype=torch.bfloat16)
        fully_shard(model, mesh=init_device_mesh("cpu", (distributed.get_world_size(),)), mp_policy=policy)
    dataset = {"path": path, "max_seq_len": 64, "chosen_template": "{response}", "rejected_template": "{prompt}"}
    dataset["cache_dir"] = f"rounded-{is_sharded}"
    steps = padless.Steps(
        "preference", AutoTokenizer.from_pretrained(folder), dataset, global_batch_size=7, rank=0, world_size=1
    )
    model.compute_reference(steps)
    files = Path(dataset["cache_dir"]).glob("references/*/*/*.v2")
    entries = np.concatenate([np.fromfile(file, ENTRY) for file in files])
    return torch.from_numpy(entries["log_prob"][np.unique(entries["key"], return_index=True)[1]])


if __name__ == "__main__":
    distributed.init_process_group("gloo")
    results = {(way, lazy): train(*sys.argv[1:], way, lazy=lazy) for way in ("ddp", "fsdp2") for lazy in (False, True)}
    for way in ("ddp", "fsdp2"):
        results[way, "pairs"] = train(*sys.argv[1:], way, "preference", cache_dir=way)
    results["reference"] = reference_log_probs(*sys.argv[1:], is_sharded=True)
    if os.environ["RANK"] == "0":
        torch.save(results, "results.pt")
    distributed.barrier()
    distributed.destroy_process_group()
