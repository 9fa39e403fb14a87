"""The scripts of docs/guides/trainer.md, with a tiny model in the place of theirs."""

import re

import pytest

from helpers import ROOT, save_tiny_llama

MODEL = "HuggingFaceTB/SmolLM2-135M"
SCRIPTS = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "guides" / "trainer.md").read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def model(smollm2, tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("guide"), smollm2)


@pytest.mark.parametrize("script", SCRIPTS, ids=["trainer", "grpo"])
def test_the_script_trains_and_shares(script, model):
    assert MODEL in script
    variables = {}
    exec(script.replace(MODEL, model), variables)
    steps = variables["trainer"].state.log_history[:-1]
    assert len(steps) == 2
    assert all(step["padless/token_ratio"] > 2 for step in steps)
