"""What a training of e860d4b left in its `save_folder`: a checkpoint, the order file and the kept losses."""

import shutil

import pytest
from pins import FORMATS, copy_inputs, files_in, read_pin

import runs
from helpers import ask, closing_streams

pytestmark = pytest.mark.quick

TRAININGS = read_pin("e860d4b/trainings.json")


@pytest.fixture(params=TRAININGS)
def training(request):
    copy_inputs()
    shutil.unpack_archive(FORMATS / "e860d4b" / f"{request.param}.zip")
    with closing_streams():
        yield TRAININGS[request.param]


def test_a_checkpoint_goes_on_with_the_same_steps_and_losses(training):
    references = files_in("cache/references")
    record = getattr(runs, training["trainer"])(training["config"])
    done = int(training["config"]["load_path"].split("-")[1].removeprefix("ba"))
    assert record.steps == {int(step): fed for step, fed in training["steps"].items() if int(step) > done}
    losses = [loss for steps_before, loss in training["losses"].items() if int(steps_before) >= done]
    assert record.losses == pytest.approx(losses, rel=1e-3)
    assert record.totals == training["totals"]
    assert references.items() <= files_in("cache/references").items()


def test_the_order_file_and_the_kept_losses_give_the_same_answers(training):
    for question, answer in training["answers"]:
        assert answer
        found = ask(*question)
        if question[0] == "find" and "answer" in found[0]:  # That release gave one entry for both answers of a pair.
            found, answer = ({(entry["step"], entry["file"], entry["row"]) for entry in own} for own in (found, answer))
        assert found == answer, question
