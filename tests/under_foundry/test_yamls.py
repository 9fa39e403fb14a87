"""Every YAML in `yamls/` runs, with a tiny model in the place of its own."""

import pytest
from omegaconf import OmegaConf

from helpers import ROOT, ask, save_yaml, sweep
from runs import train

# The tests of `padless train` run those two.
YAMLS = sorted(path for path in (ROOT / "yamls").glob("*.yaml") if path.stem not in ("lora", "cluster"))
# The guides' tests run three more, so here those are left to `make models`.


@pytest.mark.parametrize(
    "path",
    sweep(YAMLS, always=[path for path in YAMLS if path.stem not in ("chats", "dpo", "mix")]),
    ids=lambda path: path.stem,
)
def test_it_trains_on_the_tokens_that_plan_counts(path, data_and_model, tmp_path, capfd):
    data, model = data_and_model
    (tmp_path / "runs").mkdir()
    (tmp_path / "runs" / "data").symlink_to(data)
    config = OmegaConf.to_container(OmegaConf.load(path))
    config["variables"]["model"], config["max_duration"] = model, "2ba"
    is_demo = path.stem == "finetune"
    summary = {"code_paths": [str(ROOT / "demo" / "summary.py")], "loggers": {"summary": {"predictions": "."}}}
    record = train({**config, **summary} if is_demo else config)
    ask("prepare", save_yaml(config))
    assert ask("plan", "run.yaml")["run"] == {"max_duration": "2ba", **record.totals}
    assert all(0 < loss < 1 if path.stem == "dpo" else 5 < loss < 50 for loss in record.losses)
    if is_demo:
        before, after = record.values("metrics/eval/LanguageCrossEntropy")
        assert f"{before:.3f} before, {after:.3f} after" in capfd.readouterr().out
