"""Stores, line indexes and references are found under the names that releases gave them, and are not made again."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
from pins import FORMATS, copy_inputs, files_in, first_epoch, parsed, pinned_tokenizer, read_pin
from transformers import AutoModelForCausalLM

import padless
from helpers import closing_streams

pytestmark = pytest.mark.quick

CACHES = {commit: read_pin(f"{commit}/cache.json") for commit in ("1f79fe2", "e860d4b")}
REFERENCE = read_pin("e860d4b/reference.json")


@pytest.fixture(autouse=True)
def inputs():
    copy_inputs()
    with closing_streams():
        yield


def stores_and_indexes():
    return {name: stamp for name, stamp in files_in("cache").items() if name.startswith(("stores/", "lines/"))}


@pytest.mark.parametrize(("commit", "name"), [(commit, name) for commit in CACHES for name in CACHES[commit]])
def test_a_cache_is_used_and_nothing_is_made_again(commit, name):
    pin = CACHES[commit][name]
    shutil.unpack_archive(FORMATS / commit / "cache.zip")
    before = stores_and_indexes()
    assert first_epoch(pin["kind"], as_released(pin["dataset"])) == pin["steps"]
    after = stores_and_indexes()
    assert before.items() <= after.items()
    # Beside the pinned files may come checksums, and notes of why a store is still right. Chats are tokenised again.
    added = [file for file in after if file not in before and not file.endswith((".sums", ".rules3", ".of"))]
    assert bool(added) == (name == "chats")


@pytest.mark.parametrize("name", CACHES["e860d4b"])
def test_an_empty_cache_gives_the_same_steps(name):
    pin = CACHES["e860d4b"][name]
    assert first_epoch(pin["kind"], as_released(pin["dataset"])) == pin["steps"]


def as_released(dataset):
    return {**dataset, "holdout_by": "all"} if "holdout" in dataset else dataset


def dpo_outputs(state=None):
    model = padless.FlatDPO(AutoModelForCausalLM.from_pretrained("model"), beta=0.5)
    steps = padless.Steps("preference", pinned_tokenizer(), REFERENCE["dataset"], global_batch_size=5, seed=17)
    if state:
        steps.load_state_dict(state)
    model.compute_reference(steps)
    assert parsed(steps.state_dict()) == parsed(REFERENCE["state"])
    return [model(microbatch) for step in steps for microbatch in step]


@pytest.mark.parametrize("state", [None, REFERENCE["state"]], ids=["new run", "resumed"])
@pytest.mark.parametrize(("shift", "is_served"), [(1e-3, True), (2, False)], ids=["as if rounded", "stale"])
def test_a_reference_is_served_from_its_cache_once_it_is_verified(state, shift, is_served):
    shutil.unpack_archive(FORMATS / "e860d4b" / "reference.zip")
    (file,) = Path("cache/references").glob("*/*.bin")
    entries = np.fromfile(file, [("checksum", "<u8"), ("log_prob", "<f4")])
    entries["log_prob"] -= shift  # A reference that is computed again gives rewards of 0, and this one `shift / 2`.
    entries.tofile(file)
    before = files_in("cache/references")
    outputs, reward = dpo_outputs(state), shift / 2 * is_served
    for name, expected in (("chosen_rewards", reward), ("rejected_rewards", reward), ("pair_losses", math.log(2))):
        values = [value for output in outputs for value in getattr(output, name).tolist()]
        assert values == pytest.approx([expected] * 14, abs=2e-5)
    assert before.items() <= files_in("cache/references").items()
