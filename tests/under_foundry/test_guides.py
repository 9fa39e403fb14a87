"""The commands of docs/guides, with a tiny model in the place of each YAML's own."""

import json
import re
import shlex
from pathlib import Path

import pytest
from omegaconf import OmegaConf
from transformers import AutoTokenizer

from helpers import ROOT, command, save_tiny_llama
from runs import train


def commands_of(guide):
    variables = {}
    for block in re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / "guides" / f"{guide}.md").read_text(), re.DOTALL):
        for line in block.splitlines():
            words = shlex.split(re.sub(r"\$(\w+)", lambda found: variables[found[1]], line), comments=True)
            if "=" in words[0]:
                variables.update([words[0].split("=", 1)])
            else:
                yield words


@pytest.fixture(scope="module")
def model(smollm2, tmp_path_factory):
    """A tiny model with the first 4,096 of SmolLM2's tokens. With all of them, the logits take most of a run's time."""
    folder = tmp_path_factory.mktemp("guides")
    smollm2.save_pretrained(folder, legacy_format=False)
    saved = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = {token: number for token, number in saved["model"]["vocab"].items() if number < 4096}
    merges = [pair for pair in saved["model"]["merges"] if {*pair, "".join(pair)} <= vocabulary.keys()]
    saved["model"].update(vocab=vocabulary, merges=merges)
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    return save_tiny_llama(folder, AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize(
    ("guides", "trained_steps", "printed"),
    [
        (["chats", "spike"], [range(1, 11), [6, 8, 9, 10]], "step 7: loss"),
        (["preferences"], [range(1, 4)], "answer rejected"),
        (["pretraining"], [range(1, 11), range(11, 16)], "steps 11 to 15, a batch of 8"),
    ],
)
def test_the_commands_run(data_and_model, model, guides, trained_steps, printed):
    data, _ = data_and_model
    Path("runs").mkdir()
    Path("runs/data").symlink_to(data)
    Path("yamls").mkdir()
    for path in (ROOT / "yamls").iterdir():
        Path("yamls", path.name).write_text(re.sub(r"HuggingFaceTB/\S+", model, path.read_text()))
    outputs, records = [], []
    for program, *arguments in (words for guide in guides for words in commands_of(guide)):
        if program == "composer":
            path, *overrides = arguments[arguments.index("train") + 1 :]
            config = OmegaConf.merge(OmegaConf.load(path), OmegaConf.from_cli(overrides))
            records.append(train(OmegaConf.to_container(config), f"record{len(records)}"))
        elif program == "padless":
            status, output, errors = command(*arguments)
            assert status == 0, errors
            outputs.append(output)
        else:  # The fixture has run these.
            assert (program, (ROOT / arguments[0]).exists()) == ("python", True)
    assert [list(each.steps) for each in records] == list(map(list, trained_steps))
    assert printed in "".join(outputs)


def test_every_link_of_the_docs_leads_somewhere():
    for page in (ROOT / "README.md", *(ROOT / "docs").rglob("*.md")):
        for target, _, anchor in (each.partition("#") for each in re.findall(r"\]\(([^):]+)\)", page.read_text())):
            path = page.parent / target if target else page
            assert path.exists(), (page.name, target)
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE) if anchor else [""]
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in titles], (
                page.name,
                anchor,
            )
