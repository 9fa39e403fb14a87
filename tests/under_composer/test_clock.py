"""The loader takes its place from Composer's clock."""

import pytest
import torch
from composer import Callback, Trainer
from composer.utils import ObjectStoreTransientError, S3ObjectStore

import padless
from helpers import loader, pairs, sequences, write_rows
from padless.integrations.composer import object_stores
from tiny_models import tiny_model


class Fed(Callback):
    def __init__(self, looks=False):
        self.steps, self.looks = [], looks

    def batch_start(self, state, logger):
        self.steps.append([tokens[0] for tokens in sequences(state.batch)])
        if self.looks:
            next(iter(state.train_dataloader))


@pytest.fixture(params=[0, 1], ids=["no workers", "a worker"])
def make(numbers, request):
    def make(fed=None, **keys):
        dataset = {"path": write_rows("a.jsonl", pairs(20)), "shuffle": True}
        spec, fed = loader(numbers, dataset, num_workers=request.param), fed or Fed()
        model = padless.CausalLM(tiny_model("llama"))
        return Trainer(model=model, train_dataloader=spec, callbacks=fed, progress_bar=False, **keys), fed.steps

    return make


@pytest.fixture
def whole(make):
    trainer, steps = make(max_duration="2ep", save_folder="saved", save_interval="2ba")
    trainer.fit()
    trainer.close()
    return steps


@pytest.mark.parametrize("label", ["train", "mine"])
def test_each_fit_after_a_resume_goes_on(make, whole, label):
    trainer, steps = make(load_path="saved/ep0-ba2-rank0.pt", train_dataloader_label=label)
    for duration in ("1ba", "1ba", "4ba", "2ba"):
        trainer.fit(duration=duration)
    assert steps == whole[2:]


@pytest.mark.parametrize("checkpoint", [None, "saved/ep0-ba4-rank0.pt", "saved/ep1-ba6-rank0.pt"])
def test_a_look_at_a_batch_before_or_during_fit_changes_nothing(make, whole, checkpoint):
    trainer, steps = make(Fed(looks=True), load_path=checkpoint, max_duration="2ep")
    next(iter(trainer.state.train_dataloader))
    done = trainer.state.timestamp.batch.value
    trainer.fit()
    assert steps == whole[done:]


def test_reset_time_starts_the_data_again(make, whole):
    trainer, steps = make(load_path="saved/ep0-ba2-rank0.pt")
    for duration in ("3ba", "7ba"):
        trainer.fit(duration=duration, reset_time=True)
    assert steps == whole[:3] + whole[:7]


def test_a_state_that_is_loaded_without_its_clock_goes_on_and_is_saved_so(make, whole):
    trainer, steps = make(load_path="saved/ep0-ba2-rank0.pt", load_ignore_keys=["state/timestamp"])
    for _ in range(2):
        trainer.fit(duration="1ba")
    assert (steps, trainer.state.state_dict()["dataset_state"]["train"]["step"]) == (whole[2:4], 4)


def test_evaluating_on_the_training_loader_leaves_its_place(make, whole):
    trainer, steps = make()
    trainer.fit(duration="2ba")
    trainer.eval(trainer._train_data_spec)
    trainer.fit(duration="2ba")
    assert (steps, trainer.state.eval_timestamp.sample) == (whole[:4], 20)


@pytest.mark.sweep
def test_compile_config_trains_to_the_same_weights(make):
    weights = []
    for config in (None, {"backend": "aot_eager"}):
        trainer, _ = make(max_duration="4ba", compile_config=config)
        trainer.fit()
        trainer.close()
        weights.append(torch.cat([each.flatten() for each in trainer.state.model.parameters()]))
    torch.testing.assert_close(*weights)


def test_an_upload_is_tried_again(s3, monkeypatch):
    upload, faults = S3ObjectStore.upload_object, [ObjectStoreTransientError("busy")]

    def flaky(*arguments):
        if faults:
            raise faults.pop()
        upload(*arguments)

    monkeypatch.setattr(S3ObjectStore, "upload_object", flaky)
    object_stores.Destination("s3://bucket/run", None).save("a.txt", b"whole")
    assert (faults, s3.get_object(Bucket="bucket", Key="run/a.txt")["Body"].read()) == ([], b"whole")


def test_one_rank_downloads_from_mlflow_without_waiting_for_the_others(monkeypatch, tmp_path):
    fetched = []
    monkeypatch.setattr(object_stores, "MLFlowObjectStore", lambda name: "store")
    monkeypatch.setattr(object_stores, "get_file", lambda *arguments, **_: fetched.append(arguments))
    object_stores.fetch("dbfs:/databricks/mlflow-tracking/1/2/artifacts/a.jsonl", tmp_path / "a")
    assert fetched == [("databricks/mlflow-tracking/1/2/artifacts/a.jsonl", str(tmp_path / "a"), "store")]
