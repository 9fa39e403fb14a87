"""Reading the arguments of a padded call: its sequences, or the reason why it must run as it is."""

import functools
import inspect
from typing import NamedTuple

import numpy as np
from torch import Tensor, nn
from transformers import PreTrainedModel

from padless.model.padded.interception import Forward, Keywords
from padless.util.errors import PadlessError
from padless.util.labels import IGNORED
from padless.util.ranges import bounds_of

CACHES = ("past_key_values", "cache", "cache_params", "state", "mems")
_OUTPUT_SWITCHES = ("output_hidden_states", "output_router_logits")
_READ_HERE = ("input_ids", "attention_mask", "position_ids", "cu_seq_lens_q", "use_cache", "return_dict")
# These describe packed rows once more, or are meant for the head and the loss, and a model hands them on unread.
_WITHOUT_EFFECT = (
    *("cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx"),
    *("labels", "shift_labels", "num_items_in_batch", "logits_to_keep"),
)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class CannotShare(Exception):
    """Raised for a call that a tree would not answer as the stock model does. Its message is the reason."""


class NoCache:
    """Stands for the key-value cache in the output of a call that did not ask for one, and ran as a tree.

    With None in its place, a loop that hands the cache to its next call would lose the prompt unnoticed.
    """

    def __repr__(self) -> str:
        return "<no cache: call a model that padless has patched with `use_cache=True` to get one>"


class PaddedCall(NamedTuple):
    """The rows of a call, on the host. Its real tokens, row after row, are its sequences end to end."""

    tokens: np.ndarray  # `[rows, width]`, as are the next two.
    is_real: np.ndarray
    positions: np.ndarray | None  # None if the caller leaves them to the model.
    bounds: np.ndarray  # Where each sequence begins among the real tokens, and where the last one ends.
    is_packed: bool = False

    @classmethod
    def of_rows(cls, tokens: np.ndarray, is_real: np.ndarray, positions: np.ndarray | None) -> "PaddedCall":
        """Return the call in which each row that has a real token is one sequence."""
        return cls(tokens, is_real, positions, np.unique(bounds_of(is_real.sum(1))))

    @property
    def has_left_padding(self) -> bool:
        return bool((self.is_real.any(1) & ~self.is_real[:, 0]).any())

    @property
    def has_holes(self) -> bool:
        """Whether some row has padding between real tokens."""
        starts = np.diff(self.is_real.astype(np.int8), axis=1, prepend=0) > 0
        return bool((starts.sum(1) > 1).any())


def named_arguments(module: nn.Module, args: tuple[object, ...], kwargs: Keywords) -> Keywords:
    """Return all the arguments of a call of this module's `forward`, by their names."""
    return {**dict(zip(_parameter_names(type(module).forward), args, strict=False)), **kwargs}


@functools.cache
def _parameter_names(method: Forward) -> list[str]:
    return list(inspect.signature(method).parameters)[1:]


def uses_cache(arguments: Keywords) -> bool:
    """Tell whether a call brings a cache or asks for one, as those of `generate` do."""
    caches = [arguments[name] for name in CACHES if arguments.get(name) is not None]
    if any(isinstance(cache, NoCache) for cache in caches):
        raise PadlessError(
            "This cache is from a call that padless ran as a tree, which fills none. Give that call `use_cache=True`."
        )
    return bool(caches or arguments.get("use_cache"))


def output_switches(arguments: Keywords) -> Keywords:
    """Return the arguments that choose what the decoder returns beside its last hidden states."""
    return {name: arguments[name] for name in _OUTPUT_SWITCHES if name in arguments}


def read_call(model: PreTrainedModel, decoder: nn.Module, arguments: Keywords) -> PaddedCall:
    """Copy the rows of a call of the model's decoder to the host, or raise `CannotShare`."""
    _check_keywords(model, decoder, arguments)
    input_ids, mask = arguments.get("input_ids"), arguments.get("attention_mask")
    if not isinstance(input_ids, Tensor) or input_ids.ndim != 2 or input_ids.is_meta or not input_ids.numel():
        raise CannotShare("its `input_ids` are not rows of tokens")
    tokens = input_ids.cpu().numpy()
    positions = _read_positions(arguments.get("position_ids"), tokens.shape)
    is_real = _read_mask(mask, tokens.shape)
    # Flash attention drops a mask that hides nothing, and then looks for packed rows.
    is_flash = "flash" in (model.config.get_text_config()._attn_implementation or "")
    stated_bounds = arguments.get("cu_seq_lens_q")
    if mask is None or (is_real.all() and (is_flash or stated_bounds is not None)):
        bounds = _packed_bounds(positions, stated_bounds, tokens.shape)
        if len(bounds) - 1 > len(tokens):
            return PaddedCall(tokens, is_real, positions, bounds, is_packed=True)
    elif stated_bounds is not None:
        raise CannotShare("it has both padding and `cu_seq_lens_q`")
    if arguments.get("seq_idx") is not None and stated_bounds is None:
        raise CannotShare("it has `seq_idx`, and nothing else says that its rows are packed")
    if not is_real.any():
        raise CannotShare("its mask hides every token")
    return PaddedCall.of_rows(tokens, is_real, positions)


def _check_keywords(model: PreTrainedModel, decoder: nn.Module, arguments: Keywords) -> None:
    if arguments.get("output_attentions") or getattr(model.config, "output_attentions", False):
        raise CannotShare("it asks for the attention weights")
    for name, value in arguments.items():
        if value is None or name in (*_READ_HERE, *_OUTPUT_SWITCHES, *_WITHOUT_EFFECT):
            continue
        if isinstance(value, bool) and value == (name == "is_causal"):
            continue  # A switch that is off, or attention that is causal, is the default.
        if name == "cache_position" and isinstance(value, Tensor) and value.tolist() == list(range(len(value))):
            continue
        if name in _TOKEN_TYPES and isinstance(value, Tensor):
            # They mark images in a vision-language model. GPT-2 embeds them, and Llama has no use for them.
            has_images = model.config.get_text_config() is not model.config
            if (has_images and not value.any()) or (
                not has_images and name not in _parameter_names(type(decoder).forward)
            ):
                continue
        raise CannotShare(f"it has `{name}`")


def _read_mask(mask: object, shape: tuple[int, ...]) -> np.ndarray:
    if mask is None:
        return np.ones(shape, bool)
    if not isinstance(mask, Tensor) or mask.shape != shape:
        raise CannotShare("its `attention_mask` does not have the shape of its `input_ids`")
    values = mask.detach().cpu().float().numpy()
    if mask.requires_grad or not ((values == 0) | (values == 1)).all():
        raise CannotShare("its `attention_mask` is more than zeros and ones")
    return values == 1


def _read_positions(position_ids: object, shape: tuple[int, ...]) -> np.ndarray | None:
    if position_ids is None:
        return None
    if not isinstance(position_ids, Tensor) or position_ids.is_floating_point():
        raise CannotShare("its `position_ids` are not integers")
    positions = position_ids.cpu().numpy().astype(np.int64)
    if positions.ndim == 3 and (positions == positions[0]).all():  # Text has one position on all of an image's axes.
        positions = positions[0]
    if positions.shape not in (shape, (1, shape[1])):
        raise CannotShare("its `position_ids` do not have the shape of its `input_ids`")
    return np.broadcast_to(positions, shape)


def _packed_bounds(positions: np.ndarray | None, stated_bounds: object, shape: tuple[int, ...]) -> np.ndarray:
    """Find the sequences of rows that have no mask. Each row begins one, and so does each position 0."""
    rows, width = shape
    row_bounds = np.arange(rows + 1) * width
    if isinstance(stated_bounds, Tensor):
        bounds = np.unique(stated_bounds.cpu().numpy().astype(np.int64))
        if positions is None or bounds[-1] != rows * width or not np.isin(row_bounds, bounds).all():
            raise CannotShare("its `cu_seq_lens_q` does not describe its `input_ids` and `position_ids`")
        return bounds
    if positions is None:
        return row_bounds
    is_jump = np.diff(positions, axis=1, prepend=positions[:, :1] - 1) != 1
    if positions[is_jump].any():
        # Some versions of transformers begin a sequence there, and others do not.
        raise CannotShare("it has no `attention_mask`, and its `position_ids` jump to another position than 0")
    return np.union1d(row_bounds, np.flatnonzero(is_jump))


def check_head_reads_real_tokens(model: PreTrainedModel, arguments: Keywords, call: PaddedCall) -> None:
    """Raise `CannotShare` if the loss or the score of this call of the model depends on a hidden state of padding."""
    if call.is_real.all():
        return
    if type(model).__name__.endswith("ForSequenceClassification"):
        pad_token = getattr(model.config.get_text_config(), "pad_token_id", None)
        last_columns = (call.tokens != pad_token).cumsum(1).argmax(1)
        if not call.is_real[np.arange(len(call.tokens)), last_columns].all():
            raise CannotShare("the classifier reads a token that the mask hides. Set the config's `pad_token_id`")
        return
    for name in ("shift_labels", "labels"):
        labels = arguments.get(name)
        if not isinstance(labels, Tensor) or labels.shape != call.tokens.shape:
            continue
        has_label, is_real = labels.cpu().numpy() != IGNORED, call.is_real
        if name == "labels" and model.get_output_embeddings() is not None:
            has_label, is_real = has_label[:, 1:], is_real[:, :-1]
        if (has_label & ~is_real).any():
            raise CannotShare(
                f"it has labels that are predicted from padding. Make them {IGNORED} on padding, and on the first "
                "token after it"
            )
        return
