"""An objective of one's own, under Composer."""

import copy

import pytest
import torch
from composer import Trainer
from composer.loggers import InMemoryLogger

import padless
import policy_loop
from helpers import write_rows
from tiny_models import tiny_model


def test_composer_trains_as_a_plain_loop_does_and_logs_the_figures_and_an_evaluation(numbers):
    net, objective = tiny_model("llama"), policy_loop.policy_loss()
    plain = padless.FlatModel(copy.deepcopy(net), objective=objective)
    dataset = {"path": write_rows("rollouts.jsonl", policy_loop.draw_rollouts(6)), "max_seq_len": 40, "shuffle": False}
    dataset["columns"] = policy_loop.COLUMNS
    (step,) = padless.Steps("groups", numbers, dataset, global_batch_size=6)
    expected = plain(step[0])
    expected.loss.backward()
    torch.optim.SGD(plain.parameters(), 0.5).step()
    model, logger = padless.CausalLM(net, numbers, objective=objective), InMemoryLogger()
    trainer = Trainer(
        model=model,
        train_dataloader=padless.build_groups_loader(numbers, 6, dataset),
        eval_dataloader=padless.build_groups_loader(numbers, 6, dataset, evaluation=True),
        optimizers=torch.optim.SGD(model.parameters(), 0.5),
        device_train_microbatch_size=1,
        max_duration="1ba",
        loggers=logger,
        progress_bar=False,
    )
    trainer.fit()
    torch.testing.assert_close(list(net.parameters()), list(plain.parameters()))
    logged = {name: float(value) for name, value in logger.most_recent_values.items() if "oss" in name}
    assert logged["loss/train/total"] == pytest.approx(expected.loss.item(), rel=1e-4)
    assert logged["loss/train/clipped"] == pytest.approx(expected.objective_outputs["clipped"].item(), rel=1e-5)
    assert logged["metrics/eval/ObjectiveLoss"] == pytest.approx(plain(step[0]).loss.item(), rel=1e-4)
