"""One YAML under Foundry, and on plain Composer with transformers 5."""

import json
import subprocess

import pytest

from helpers import ROOT, pairs, run_config, save_yaml, write_rows
from runs import launch_plain, train


def python_of(environment):
    if not (path := ROOT / f".venv-{environment}" / "bin" / "python").exists():
        pytest.skip(f"`make test` builds {path.parents[1].name}")
    return str(path)


def test_losses_are_the_same_and_a_checkpoint_of_either_resumes_under_the_other(tiny):
    evaluation = {"dataset": {"path": "a.jsonl"}, "metrics": ["loss"], "overwrite": True}
    config = run_config(
        tiny,
        {"path": write_rows("a.jsonl", pairs(22)), "shuffle": True},
        optimizer={"name": "decoupled_lionw", "lr": 1e-3, "weight_decay": 1e-4},
        scheduler={"name": "cosine_with_warmup", "t_warmup": "2ba", "alpha_f": 0.1},
        algorithms={"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.5}},
        callbacks={"padless_generation_eval": evaluation},
        save_interval="3ba",
    )
    config["eval_loader"], python = dict(config["train_loader"]), python_of("composer")
    foundry = train({**config, "save_folder": "foundry"}, "a")
    plain = launch_plain({**config, "save_folder": "plain"}, 2, "b", python=python, uses_composer_command=True)
    for name in ("loss/train/total", "metrics/eval/TokenAccuracy", "metrics/train/LanguagePerplexity"):
        assert plain.values(name) == pytest.approx(foundry.values(name), rel=1e-4)
    for resumed in (
        train({**config, "load_path": "plain/ep0-ba3-rank0.pt"}, "c"),
        launch_plain({**config, "load_path": "foundry/ep0-ba3-rank0.pt"}, 2, "d", python=python),
    ):
        assert resumed.steps == {step: fed for step, fed in foundry.steps.items() if step > 3}
        assert resumed.losses == pytest.approx(foundry.losses[3:], rel=1e-4)

    # Where there is no Composer either, its checkpoint can still be evaluated.
    arguments = "evaluate", save_yaml(config), "--checkpoint", "foundry/latest-rank0.pt", "--json"
    scores = json.loads(subprocess.check_output([python_of("core"), "-m", "padless", *arguments]))["eval"]
    assert scores["loss"] == pytest.approx(foundry.values("metrics/generation/eval/loss")[-1], rel=1e-5)
    assert scores["predictions"] == "predictions/eval-step6.jsonl"
