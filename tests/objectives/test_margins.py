"""A pair's `margin` enters a reward model's loss, and no other loss drops it in silence."""

import pytest
import torch
from transformers import AutoModelForSequenceClassification

import padless
from helpers import pairs, write_rows
from tiny_models import tiny_model

pytestmark = pytest.mark.quick

MARGINS = [2.5, None, 0, -1, "0.5"]


def steps_of(tokenizer, margins=MARGINS, **keys):
    rows = [
        {"prompt": row["prompt"], "chosen": row["response"], "rejected": "7 7", "margin": margin}
        for row, margin in zip(pairs(len(margins)), margins, strict=True)
    ]
    dataset = {"path": write_rows("a.jsonl", rows), "max_seq_len": 32, **keys}
    return padless.Steps("preference", tokenizer, dataset, global_batch_size=5, microbatch_size=1)


@pytest.mark.parametrize(
    ("keys", "margins"),
    [({}, [2.5, 0, 0, -1, 0.5]), ({"lazy": True}, [2.5, 0, 0, -1, 0.5]), ({"ignore_fields": ["margin"]}, [0] * 5)],
)
def test_the_reward_loss_takes_each_pairs_margin(numbers, keys, margins):
    model = padless.FlatReward(AutoModelForSequenceClassification.from_config(tiny_model("llama", num_labels=1).config))
    (step,) = steps_of(numbers, **keys)
    assert len(step) > 1
    expected = 0
    for microbatch in step:
        output, first_tokens = model(microbatch), microbatch["input_ids"][microbatch["position_ids"] == 0][::2]
        lead = output.chosen_rewards - output.rejected_rewards - torch.tensor(margins)[first_tokens - 10]
        torch.testing.assert_close(output.pair_losses, -torch.nn.functional.logsigmoid(lead))
        expected += len(lead)
    assert expected == 5


@pytest.mark.parametrize("keys", [{}, {"lazy": True}], ids=str)
def test_dpo_refuses_a_margin_before_training(numbers, keys):
    with pytest.raises(padless.PadlessError, match=r"ignore_fields: \[margin\]"):
        padless.FlatDPO(tiny_model("llama")).compute_reference(steps_of(numbers, **keys))


@pytest.mark.parametrize("margin", ["much", True, [1], "nan"])
def test_a_margin_that_is_no_number_is_refused(numbers, margin):
    with pytest.raises(padless.PadlessError, match="row 2: The field `margin` must be a number"):
        steps_of(numbers, [1, margin])
