"""What each version stored still opens. The files in `formats` are never written again."""

import json

import pytest

import padless
from helpers import ROOT, ask, loader, one_epoch, sequences
from padless.data.sources.locate import locate
from padless.data.store.reader import Store

pytestmark = pytest.mark.quick

FOLDER = ROOT / "tests" / "formats" / "1"
DATASET = {"path": str(FOLDER / "rows.jsonl"), "max_seq_len": 20, "shuffle": True}
RUNS = json.loads((FOLDER / "runs.json").read_text())


@pytest.mark.parametrize("version", "12")
def test_a_store_opens_whole(numbers, version):
    batches = loader(numbers, DATASET).dataloader.dataset
    (new,) = batches.schedule.dataset.stores()
    old = Store(FOLDER.parent / version / "store", locate(batches.config.dataset.location))
    assert (old.digest, old.counts, list(old.notes())) == (new.digest, new.counts, list(new.notes()))
    found = [
        [
            (each.tokens.tolist(), each.mask.tolist())
            for each in store.sequences_of(store.records_of(store.lengths.by_length.whole()))
        ]
        for store in (old, new)
    ]
    assert found[0] == found[1]
    assert len(found[0]) == 24


@pytest.mark.parametrize("run", RUNS, ids=lambda run: str(run["keys"]))
def test_a_state_resumes_in_its_order(numbers, run):
    spec = loader(numbers, {**DATASET, **run["keys"]})
    spec.dataloader.dataset.load_state_dict(run["state"])
    assert [tokens[0] for tokens in one_epoch(spec)] == run["rest_of_epoch"]


def test_a_predictions_file_scores_as_it_did():
    scores = {"token_f1": 0.75, "exact_match": 0.5, "loss": 2.5, "rows": 2}
    assert ask("score", FOLDER / "predictions.jsonl") == {**scores, "prompt_truncated": 0}


@pytest.mark.parametrize("run", RUNS, ids=lambda run: str(run["keys"]))
def test_a_state_resumes_in_its_order_in_a_plain_loop(numbers, run):
    steps = padless.Steps("finetuning", numbers, {**DATASET, **run["keys"]}, global_batch_size=4)
    steps.load_state_dict(run["state"])
    assert [tokens[0] for (batch,) in steps for tokens in sequences(batch)] == run["rest_of_epoch"]
