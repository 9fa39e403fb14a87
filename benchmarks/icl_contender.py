"""Foundry's in-context evaluation with one of its models, on the settings in the first argument. A turn is one task."""

import json
import statistics
import sys
from pathlib import Path

from composer import Trainer
from composer.core import Callback, State
from composer.loggers import Logger
from llmfoundry.utils.builders import build_composer_model, build_icl_evaluators, build_tokenizer
from torch.nn import functional

from benchmarks.turns import Turns

TURNS, SETTINGS = Turns(), json.loads(sys.argv[1])
_SPARE_TOKENS = 2  # Foundry tokenises the shots, the question and the choice apart.


class ChoiceLosses(Callback):
    """Keeps the cross-entropy of each choice, for comparing the two sides."""

    def eval_start(self, state: State, logger: Logger) -> None:
        self.losses: list[float] = []

    def eval_after_forward(self, state: State, logger: Logger) -> None:
        rows = zip(state.outputs, state.batch["input_ids"], state.batch["continuation_indices"], strict=True)
        for logits, tokens, indices in rows:
            self.losses.append(float(functional.cross_entropy(logits[indices - 1].float(), tokens[indices])))


tokenizer, choice_losses = build_tokenizer(SETTINGS["model"], {}), ChoiceLosses()
keys = {"pretrained_model_name_or_path": SETTINGS["model"], "attn_implementation": "sdpa"}
model = build_composer_model(SETTINGS["name"], keys, tokenizer)
trainer = Trainer(model=model, precision=SETTINGS["precision"], callbacks=choice_losses, progress_bar=False)
TURNS.count_tokens_of(model.model)
for turn in SETTINGS["turns"]:
    path = Path(turn["path"])
    task = {"label": path.stem, "dataset_uri": str(path), "icl_task_type": "multiple_choice", "num_fewshot": [0]}
    task.update(prompt_string=SETTINGS["shots"], example_delimiter="")
    folder = path.parent / SETTINGS["name"]
    folder.mkdir(exist_ok=True)
    # Every row is padded to this length, so the shortest that fits is the stock model's best.
    max_seq_len = turn["longest"] + _SPARE_TOKENS
    (evaluator,), _ = build_icl_evaluators([task], tokenizer, max_seq_len, SETTINGS["batch_size"], str(folder))
    evaluator.dataloader.dataloader.dataset[0]  # The first look-up tokenises the task.
    TURNS.begin_step()
    trainer.eval(evaluator)
    (accuracy,) = trainer.state.eval_metrics[evaluator.label].values()
    TURNS.end_step(statistics.mean(choice_losses.losses), accuracy=float(accuracy.compute()), tokens=turn["tokens"])
TURNS.begin_step()  # Saying that it is ready ends the last turn.
