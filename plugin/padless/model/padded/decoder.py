"""The decoder of a transformers model: all of it but the head. It takes token ids and gives hidden states."""

from typing import TYPE_CHECKING

import torch
import transformers
from torch import nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from padless.model.hugging_face.backbone import HuggingFaceBackbone
from padless.model.inputs import FlatInputs
from padless.model.patching import Patch
from padless.util.errors import PadlessError

if TYPE_CHECKING:
    from transformers import PretrainedConfig

_SOFTCAP = "attn_logit_softcapping"

# Faults of these models under transformers 4, which the check of a short row's hidden states does not show.
_READS_PADDING_IN_VERSION_4 = {
    "jetmoe": "its loss shifts the labels twice, and so reads the logits of padding",
    "moshi": "its loss shifts the labels twice, and so reads the logits of padding",
    "zamba2": "its scan carries state backwards, from the padding to the tokens before it",
}


def transformers_model_in(model: nn.Module) -> PreTrainedModel:
    """Return the outermost model of transformers, without wrappers such as PEFT's, DDP or torch.compile's."""
    modules = model.modules() if isinstance(model, nn.Module) else ()
    inner = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if inner is None:
        raise PadlessError(
            f"`padless.patch` takes a model of transformers, or a trainer of transformers or TRL, not "
            f"{type(model).__name__}."
        )
    return inner


class Headless(nn.Module):
    """A model whose logits are its decoder's last hidden states, so that the flat pass and its check can run it.

    It calls the decoder past its hooks, since it runs within a call of the decoder.
    """

    def __init__(self, model: PreTrainedModel, decoder: nn.Module) -> None:
        super().__init__()
        self.model, self.decoder, self.head = model, decoder, nn.Identity()

    @property
    def peft_config(self) -> object:
        """The configs of PEFT's adapters, if the model has any."""
        return getattr(self.model, "peft_config", None)

    @property
    def active_adapters(self) -> list[str]:
        """The names of the adapters that some layer uses."""
        layers = (vars(module) for module in self.model.modules())
        return [name for layer in layers for name in layer.get("_active_adapter", ())]

    def forward(self, **arguments: object) -> ModelOutput:
        output = self.decoder.forward(**arguments)
        if getattr(output, "last_hidden_state", None) is None:
            raise NotImplementedError("no part of it takes token ids and gives hidden states")
        return _with_logits(output, self.head(output.last_hidden_state))


@torch.compiler.disable
def _with_logits(of_decoder: ModelOutput, logits: torch.Tensor) -> ModelOutput:
    """torch.compile would rebuild a bare `ModelOutput` without its attributes."""
    return ModelOutput(logits=logits, of_decoder=of_decoder)


class DecoderBackbone(HuggingFaceBackbone):
    """The backbone of a model whose head and loss run in their own way, on hidden states that are padded again."""

    predicts_tokens = False

    def __init__(self, model: PreTrainedModel, decoder: nn.Module) -> None:
        self.headless = Headless(model, decoder)
        super().__init__(model)
        fault = _READS_PADDING_IN_VERSION_4.get(model.config.model_type)
        if fault and transformers.__version__.startswith("4."):
            raise self.refusal(f"under transformers 4, {fault}")

    def add_hooks(self) -> None:
        """Add none, so that nothing is left in a model that is unpatched."""

    def head(self) -> nn.Module:
        return self.headless.head

    @property
    def has_router_loss(self) -> bool:
        """The model computes that itself, from router logits that are padded again."""
        return False

    def patches(self, inputs: FlatInputs) -> list[Patch]:
        return super().patches(inputs) + self.ignored_softcap()

    def shrunk_limits(self) -> list[Patch]:
        return super().shrunk_limits() + self.ignored_softcap()

    def ignored_softcap(self) -> list[Patch]:
        """Return the patches that take attention's softcap away where the stock model ignores it, as SDPA does."""
        if self.config._attn_implementation != "sdpa" or not getattr(self.config, _SOFTCAP, None):
            return []
        owners: list[nn.Module | PretrainedConfig] = [*self._configs, *self._mixers]
        return [(owner, _SOFTCAP, None) for owner in owners if _SOFTCAP in vars(owner)]

    def adds_noise_by_length(self) -> bool:
        """Tell whether NEFTune is on, whose noise is scaled by the width of the padded batch."""
        embeddings = self.inner.get_input_embeddings()
        return embeddings.training and bool(getattr(embeddings, "neftune_noise_alpha", None))

    def refusal(self, cause: str) -> PadlessError:
        return PadlessError(
            f"{type(self.inner).__name__} cannot run without its padding: {cause}. Leave out `padless.patch` for "
            "this model."
        )
