"""A Foundry logger that prints what the demo's run achieved."""

from typing import Any

from composer.core import State
from composer.loggers import InMemoryLogger, Logger
from composer.utils import dist
from llmfoundry.registry import loggers


class Summary(InMemoryLogger):
    def __init__(self, predictions: str) -> None:
        super().__init__()
        self._predictions, self._has_news = predictions, False

    def _values(self, name: str) -> list[Any]:
        return [value for _, value in self.data[name]]

    def batch_end(self, state: State, logger: Logger) -> None:
        if dist.get_global_rank() == 0:
            step, loss = state.timestamp.batch.value, self._values("loss/train/total")[-1]
            print(f"Step {step} of {state.max_duration.value}: loss {loss:.3f}", flush=True)

    def fit_end(self, state: State, logger: Logger) -> None:
        self._has_news = dist.get_global_rank() == 0

    def post_close(self) -> None:
        """Only now is the last evaluation done."""
        if not self._has_news:
            return
        loss, f1 = map(self._values, ("metrics/eval/LanguageCrossEntropy", "metrics/generation/eval/token_f1"))
        real, computed, avoided = (
            sum(self._values(f"padless/tokens/{key}")) for key in ("real", "computed", "padding_avoided")
        )
        print(f"\nEval loss        {loss[0]:.3f} before, {loss[-1]:.3f} after")
        print(f"Token F1         {f1[0]:.3f} before, {f1[-1]:.3f} after")
        print(
            f"Padding avoided  {avoided:,} tokens, {avoided / (avoided + real):.0%} of what the stock loader would feed"
        )
        print(f"Tokens computed  {computed:,}, for {real:,} real ones")
        print(f"Predictions      {self._predictions}")


loggers.register("summary", func=Summary)
