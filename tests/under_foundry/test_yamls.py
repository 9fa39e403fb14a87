"""Every YAML in `yamls/` runs, with a tiny model in the place of its own."""

import runpy

import pytest
from omegaconf import OmegaConf

from helpers import ROOT, ask, save_tiny_llama, save_yaml, write_rows
from runs import train


@pytest.fixture(scope="module")
def data_and_model(tmp_path_factory, smollm2):
    folder = tmp_path_factory.mktemp("yamls")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        runpy.run_path(str(ROOT / "demo" / "make_data.py"))["main"](["--corpora"])
        solutions = [{"is_correct": each, "solution": f"It is {each}."} for each in (True, False)]
        rows = [{"question": f"Is {number} so?", **dict(enumerate(solutions))} for number in range(120)]
        patch.setattr("sys.argv", ["", write_rows("solutions.jsonl", rows)])
        runpy.run_path(str(ROOT / "demo" / "make_pairs.py"))
    return folder / "runs" / "data", save_tiny_llama(folder / "model", smollm2)


@pytest.mark.parametrize(
    "path", sorted(each for each in (ROOT / "yamls").glob("*.yaml") if each.stem != "lora"), ids=lambda path: path.stem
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
