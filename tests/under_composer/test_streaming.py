"""Streams under `padless train`, on several ranks. These run beside transformers 5."""

import pytest
import transformers
from omegaconf import OmegaConf

from architectures import build
from helpers import ROOT, ask, run_config, save_yaml, words, write_mds
from padless.__main__ import main
from runs import launch_plain, train_plain

pytestmark = pytest.mark.skipif("qwen3_5_text" not in transformers.CONFIG_MAPPING, reason="needs transformers 5")


def test_the_cluster_yaml_streams_into_qwen3_5_on_two_ranks_and_resumes_from_a_sharded_checkpoint(numbers, tmp_path):
    build("qwen3_5_text").save_pretrained("model")
    numbers.save_pretrained("model")
    for name, first in (("web", 10), ("code", 100), ("textbooks", 200)):
        rows = [{"text": words([first + row, *range(300, 303 + row % 9)])} for row in range(60)]
        write_mds(f"data/{name}", rows, {"text": "str"}, size_limit=600, hashes=["xxh64"])
    loaded = OmegaConf.load(ROOT / "yamls" / "cluster.yaml")
    loaded.variables = {name: str(tmp_path / name) for name in loaded.variables}
    config = OmegaConf.to_container(loaded)
    config.update(
        precision="fp32", max_seq_len=32, max_duration="10ba", global_train_batch_size=10, save_interval="4ba"
    )
    config.update(save_num_checkpoints_to_keep=-1, log_to_console=False)
    config["optimizer"]["lr"] = 1e-2
    config["train_loader"]["num_workers"] = 0
    stages = ask("plan", save_yaml(config), "--world-size", 2, main=main)["stages"]
    assert [(stage["first_step"], stage["last_step"]) for stage in stages] == [(1, 9), (10, 10)]

    whole = launch_plain(config, 2, "whole", FSDP_VERSION="2")
    assert [sum(tokens[0] >= 200 for tokens in step) for step in whole.steps.values()] == [0] * 9 + [5]
    assert len(list(tmp_path.glob("saved/cluster/ep0-ba8/*.distcp"))) == 2
    latest = tmp_path / "saved/cluster/latest-sharded-rank0"
    latest.unlink()
    latest.symlink_to("ep0-ba8")
    resumed = launch_plain({**config, "save_overwrite": True}, 2, "resumed", FSDP_VERSION="2")
    assert (list(resumed.steps), resumed.losses) == ([9, 10], whole.losses[8:])
    assert resumed.has_the_weights_of(whole)


def test_one_rank_resumes_the_streams_of_two_on_the_same_losses(numbers):
    build("qwen3_5_text").save_pretrained("model")
    numbers.save_pretrained("model")
    rows = [{"text": words([10 + row, *range(300, 303 + row % 9)])} for row in range(40)]
    dataset = {"remote": write_mds("mds", rows, {"text": "str"}, size_limit=600), "shuffle": True}
    config = run_config("model", dataset, loader_name="padless_text", max_duration="6ba")
    whole = launch_plain({**config, "save_folder": "saved", "save_interval": "3ba"}, 2, "whole")
    resumed = train_plain({**config, "load_path": "saved/ep0-ba3-rank0.pt"}, "resumed")
    assert resumed.steps == {step: whole.steps[step] for step in (4, 5, 6)}
    assert resumed.losses == pytest.approx(whole.losses[3:], rel=1e-5)
