"""Real runs on several ranks."""

import copy
from pathlib import Path

import pytest

from helpers import ROOT, ask, pairs, read_rows, run_config, save_yaml, write_mds, write_rows
from runs import launch, launch_nodes, launcher, train

EVAL_LOSS = "metrics/eval/LanguageCrossEntropy"
F1 = "metrics/generation/eval/token_f1"


@pytest.fixture(scope="module")
def parity(tiny, tmp_path_factory):
    """A config whose last step has one row, fewer than the ranks, and the record of the stock run of it."""
    folder = tmp_path_factory.mktemp("parity")
    rows = [{**row, "response": "5 " + row["response"]} for row in pairs(17, 30)]

    def keys(name, own):
        kwargs = {"data_files": write_rows(folder / name, own), "cache_dir": str(folder)}
        dataset = {
            "hf_name": "json",
            "hf_kwargs": kwargs,
            "split": "train",
            "shuffle": False,
            "decoder_only_format": True,
        }
        return {
            "dataset": {**dataset, "max_seq_len": 64},
            **{"num_workers": 0, "prefetch_factor": None, "persistent_workers": False, "drop_last": False},
        }

    def config(model, loader):
        loaders = {
            "train_loader": {"name": loader, **keys("a.jsonl", rows)},
            "eval_loader": {"name": loader, **keys("b.jsonl", rows[:5])},
        }
        whole = run_config(
            tiny, {}, **loaders, device_train_microbatch_size=1, device_eval_batch_size=2, eval_first=True
        )
        whole["model"]["name"] = model
        whole["optimizer"] = {"name": "sgd", "lr": 0.3}
        return whole

    ours = config("padless_causal_lm", "padless_finetuning")
    sets = {
        "eval": {"path": write_rows(folder / "c.jsonl", rows[:7])},
        "one": {"path": write_rows(folder / "d.jsonl", rows[:1])},
    }
    ours["callbacks"] = {
        "padless_generation_eval": {"datasets": sets, "batch_size": 3, "max_new_tokens": 4, "overwrite": True},
        "padless_monitor": {},
    }
    return ours, train(config("hf_causal_lm", "finetuning"), str(folder / "stock"))


def written():
    return {path.name: path.read_bytes() for path in Path("predictions").iterdir()}


def test_one_and_two_ranks_log_the_stock_losses_and_write_the_same_predictions(parity):
    config, stock = parity
    files = []
    for ranks in (1, 2):
        record = launch(config, ranks, f"on{ranks}", uses_composer_command=ranks == 2)
        assert record.losses == pytest.approx(stock.losses, rel=1e-5)
        assert len(record.losses) == 5
        assert record.has_the_weights_of(stock, 1e-5)
        for name in (EVAL_LOSS, "metrics/eval/TokenAccuracy", "metrics/train/LanguagePerplexity"):
            assert record.values(name) == pytest.approx(stock.values(name), rel=1e-4)
        assert record.totals == stock.totals
        assert sum(record.values("padless/tokens/real")) == stock.totals["tokens"]
        assert ask("score", "predictions/eval-step5.jsonl")["token_f1"] == record.metric(F1)[5] > 0
        files.append(written())
        Path("predictions").rename(f"predictions{ranks}")
    assert files[0] == files[1]
    assert [line["row"] for line in read_rows("predictions2/eval-step5.jsonl")] == list(range(1, 8))


def test_fsdp2_trains_evaluates_and_resumes_from_a_sharded_checkpoint(parity):
    config, stock = parity
    train(config)
    expected = written()
    fsdp = {"activation_checkpointing": True, "state_dict_type": "sharded"}
    config = {**config, "fsdp_config": fsdp, "save_folder": "saved", "save_interval": "2ba"}
    config["optimizer"] = {"name": "sgd", "lr": 0.3}
    whole = launch(config, 2, "whole", FSDP_VERSION="2")
    assert whole.has_the_weights_of(stock, 1e-5)
    assert whole.losses == pytest.approx(stock.losses, rel=1e-4)
    assert whole.values(EVAL_LOSS) == pytest.approx(stock.values(EVAL_LOSS), rel=1e-4)
    assert written() == expected
    resumed = launch({**config, "save_folder": None, "load_path": "saved/ep0-ba2"}, 2, "resumed", FSDP_VERSION="2")
    assert resumed.losses == whole.losses[2:]
    changed = "global_train_batch_size=8", "train_loader.dataset.on_change=continue", "--checkpoint", "saved/ep0-ba2"
    assert [each["row"] for each in ask("show", "resumed.yaml", "--step", 3, *changed)] == list(range(9, 17))


def test_a_killed_run_resumes_to_the_same_weights_with_dropout(tiny):
    config = run_config(
        tiny, {"path": write_rows("a.jsonl", pairs(70)), "shuffle": True, "packing": True}, max_duration="2ep"
    )
    config["model"]["config_overrides"] = {"attention_dropout": 0.2}
    config["train_loader"]["num_workers"] = 1
    whole = launch(config, 2, "whole")
    config.update(run_name="run", save_folder="saved", save_interval="2ba", autoresume=True)
    launch(config, 2, "killed", kill_at=8)
    resumed = launch(config, 2, "resumed")
    assert resumed.losses == whole.losses[6:]
    assert resumed.has_the_weights_of(whole)


def test_remote_shards_with_a_small_cache_survive_a_kill_and_resume_on_one_rank_and_two(tiny, s3):
    folder = write_mds("mds", pairs(150), {"prompt": "str", "response": "str"}, size_limit=1200)
    for path in Path(folder).iterdir():
        s3.upload_file(str(path), "bucket", f"data/{path.name}")
    dataset = {
        "remote": "s3://bucket/data",
        "local": "local",
        "shuffle": True,
        "shuffle_block_size": 16,
        "cache_limit": 9000,
    }
    assert sum(path.stat().st_size for path in Path(folder).glob("*.mds")) > dataset["cache_limit"]
    config = run_config(tiny, dataset, global_train_batch_size=16, max_duration="2ep")
    config["train_loader"]["num_workers"] = 1
    whole = train(
        {
            **config,
            "train_loader": {"name": "padless_finetuning", "dataset": {**dataset, "local": None, "max_seq_len": 64}},
        }
    )
    saving = {**config, "run_name": "run", "save_folder": "saved", "save_interval": "4ba", "autoresume": True}
    killed = launch(saving, 2, "killed", kill_at=7)
    assert killed.losses == pytest.approx(whole.losses[:6], rel=1e-4)
    on_two = launch(saving, 2, "two")
    config["train_loader"]["num_workers"] = 0
    on_one = train({**config, "load_path": "saved/ep0-ba4-rank0.pt"}, "one")
    for resumed in (on_one, on_two):
        assert resumed.steps == {step: fed for step, fed in whole.steps.items() if step > 4}
        assert resumed.losses == pytest.approx(whole.losses[4:], rel=1e-4)
    assert sum(path.stat().st_size for path in Path("local").glob("*.mds")) <= dataset["cache_limit"]


def test_two_nodes_with_their_own_caches_give_the_losses_and_weights_of_one_rank(parity):
    config, stock = parity
    record = launch_nodes({**config, "callbacks": {}}, 2)
    assert record.losses == pytest.approx(stock.losses, rel=1e-5)
    assert record.has_the_weights_of(stock, 1e-5)
    assert all(any(Path(f"record-node{node}/cache/stores").iterdir()) for node in range(2))


def test_two_replicas_train_as_one_rank_and_are_counted_once(parity):
    config, stock = copy.deepcopy(parity)
    config["global_train_batch_size"] *= 2  # Foundry divides it among all ranks, replicas too.
    config["train_loader"]["dataset"]["replication"] = config["eval_loader"]["dataset"]["replication"] = 2
    record = launch(config, 2)
    assert record.losses == pytest.approx(stock.losses, rel=1e-5)
    assert record.values(EVAL_LOSS) == pytest.approx(stock.values(EVAL_LOSS), rel=1e-4)
    assert record.has_the_weights_of(stock, 1e-5)
    assert record.totals == stock.totals
    plan = ask("plan", save_yaml(config), "--world-size", 2)
    assert (plan["world_size"], plan["run"]) == (2, {"max_duration": "1ep", **stock.totals})


@pytest.mark.parametrize("name", ["padless_causal_lm", "padless_mpt"])
def test_fsdp1_with_auto_microbatching_survives_an_overflow_on_one_rank_at_step_5(tiny, name):
    dataset = {"path": write_rows("a.jsonl", pairs(56, 30))}
    config = run_config(tiny, dataset, global_train_batch_size=8, optimizer={"name": "sgd", "lr": 0.1})
    if name == "padless_mpt":
        config["model"] = {"name": name, "d_model": 32, "n_heads": 4, "n_layers": 2, "vocab_size": 512}
    one_rank = train(config, "one")
    config.update(
        fsdp_config={"mixed_precision": "PURE", "activation_checkpointing": True},
        precision="amp_bf16",
        device_train_microbatch_size="auto",
        dist_timeout=60,
        code_paths=[str(ROOT / "tests" / "as_on_gpus.py")],
        callbacks={"overflow": {"rank": 1, "steps": [5]}},
    )
    record = launch(config, 2)
    assert record.values("trainer/device_train_microbatch_size") == [4, 4, 4, 4, 2, 2, 2]
    assert record.losses == pytest.approx(one_rank.losses, rel=2e-2)
    assert record.has_the_weights_of(one_rank, 3e-3)


WAITING = """
import datetime, sys, time
from torch import distributed
from padless.batching.distributed import all_finish_together

distributed.init_process_group("gloo")
distributed.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=1))
with all_finish_together():
    time.sleep(4 * distributed.get_rank())
distributed.barrier()
print("met")
with all_finish_together():
    if distributed.get_rank():
        raise ValueError("a bad row")
"""


def test_a_waiting_rank_outlasts_the_timeout_and_reports_the_fault_of_another():
    Path("waiting.py").write_text(WAITING)
    done = launcher(2, "waiting.py")
    assert "met" in done.stdout
    assert "PadlessError: Rank 1: a bad row" in done.stderr


def test_a_killed_run_goes_on_with_more_ranks_a_larger_batch_and_a_new_source(tiny):
    rows = pairs(400)
    a, b, c = (
        {"name": name, "path": write_rows(f"{name}.jsonl", own), "weight": weight}
        for name, own, weight in (("a", rows[:150], 0.5), ("b", rows[150:250], 0.2), ("c", rows[250:], 0.3))
    )
    dataset = {"sources": [a, b], "shuffle": True, "on_change": "continue"}
    config = run_config(tiny, dataset, max_duration="25ba", run_name="run", autoresume=True)
    config.update(save_folder="saved", save_interval="5ba", callbacks={"padless_monitor": {"keep_losses": True}})
    killed = launch(config, 1, "killed", kill_at=13)
    config["train_loader"]["dataset"]["sources"].append(c)
    resumed = launch({**config, "global_train_batch_size": 12}, 2, "resumed")
    trained = [sum(resumed.values(f"padless/sources/{name}/trained")) for name in "abc"]
    assert [each / sum(trained) for each in trained] == pytest.approx([0.5, 0.2, 0.3], abs=0.009)  # One row.

    fed = [(step, tokens[0] - 10) for step, own in {**killed.steps, **resumed.steps}.items() for tokens in own]
    assert len({row for _, row in fed}) == len(fed) == 10 * 4 + 15 * 12
    first = {"a": 0, "b": 150, "c": 250}
    listed = ask("losses", "resumed.yaml")
    assert sorted((each["step"], first[each["source"]] + each["row"] - 1) for each in listed) == sorted(fed)
    assert all(int(each["text"].split()[0]) == first[each["source"]] + each["row"] + 9 for each in listed)
