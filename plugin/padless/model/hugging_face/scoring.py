"""A transformers model for sequence classification, with one score, on a flat row."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from torch import Tensor, nn

from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch, patched_attributes
from padless.model.scores import Needs
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


class ScoringBackbone(HuggingFaceBackbone):
    """The backbone of a classifier with one label.

    Such a model keeps only the last position of what its head gives. So all that is read goes in that one position.
    """

    predicts_tokens = False

    def __init__(self, inner: "PreTrainedModel") -> None:
        if not isinstance(getattr(inner, "score", None), nn.Module) or inner.config.num_labels != 1:
            raise PadlessError(
                f"A reward model is a causal model with one score, which {type(inner).__name__} is not. Load it with "
                "`AutoModelForSequenceClassification` and `num_labels=1`."
            )
        super().__init__(inner)

    def head(self) -> nn.Module:
        return getattr(self.inner.score, "_fsdp_wrapped_module", self.inner.score)

    def replace_head(self, replacement: Callable[[Tensor], Tensor]) -> Patch:
        return super().replace_head(lambda hidden: replacement(hidden)[:, None])

    def _without_pad_token(self) -> list[Patch]:
        """With a pad token, the model would look for the last position among its `input_ids`."""
        return [(config, "pad_token_id", None) for config in (self.inner.config, self.config)]

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        return super().patches(inputs) + self._without_pad_token()

    def call_unchanged(self, model: nn.Module, input_ids: Tensor, *, is_fused: bool) -> Tensor:
        with patched_attributes(self.replace_head(self.head_forward()), *self._without_pad_token()):
            return super().call_unchanged(model, input_ids, is_fused=is_fused)

    def shrunk_limits(self) -> list[Patch]:
        # The start-up check compares hidden states, which tell more than one score.
        return [*super().shrunk_limits(), (self.head(), "forward", lambda hidden: hidden)]


def backbone_of(inner: "PreTrainedModel", needs: Needs) -> HuggingFaceBackbone:
    """Return the backbone with which a model of transformers gives what an objective needs."""
    return ScoringBackbone(inner) if needs == "score" else HuggingFaceBackbone(inner)


def take_pad_token(config: "PretrainedConfig", tokenizer: "PreTrainedTokenizerBase") -> None:
    """Give the config the tokenizer's pad token, since transformers scores a batch only with one.

    The EOS is not made the pad token, since it would then go unread.
    """
    if getattr(config, "pad_token_id", None) is None and tokenizer.pad_token_id != tokenizer.eos_token_id:
        config.pad_token_id = tokenizer.pad_token_id
