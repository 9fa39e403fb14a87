"""The start-up check: on this model and device, a flat row must give what its sequences give alone."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from padless.batches.flat import flat_bounds
from padless.model.backbone import Backbone, FlatOutput, patched_attributes
from padless.model.row import lay_out
from padless.util.errors import PadlessError

_LENGTHS = [12, 7, 11]
_COMMON_PREFIX = 8  # Of the first and the last.


class Abilities(NamedTuple):
    shares_prefixes: bool
    chunks_loss: bool


def check(backbone: Backbone, model: nn.Module, device: torch.device) -> Abilities:
    """Refuses a model that leaks, and says which shortcuts are exact. It draws no random number."""
    try:
        with torch.no_grad(), patched_attributes(*((module, "training", False) for module in model.modules())):
            return _compare(backbone, model, device)
    except (PadlessError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise refusal(backbone, f"a flat row fails with {error!r}") from error
    finally:
        torch.clear_autocast_cache()  # It holds copies of the weights that lead no gradient back.


def refusal(backbone: Backbone, cause: str) -> PadlessError:
    return PadlessError(
        f"{type(backbone.inner).__name__} cannot train on padding-free batches: {cause}. Give the loaders "
        "`collator: padded`, which suits any model."
    )


def _compare(backbone: Backbone, model: nn.Module, device: torch.device) -> Abilities:
    vocabulary = backbone.inner.config.vocab_size
    rows = ((torch.arange(3 * max(_LENGTHS), device=device) * 37 + 11) % vocabulary).view(3, -1)
    rows[2, :_COMMON_PREFIX] = rows[0, :_COMMON_PREFIX]
    others = torch.cat([(rows[:1] + 1) % vocabulary, rows[1:]])

    def flat(tokens: Tensor, *, shares: bool = False, chunks: bool = False) -> FlatOutput:
        ids = torch.cat([row[:length] for row, length in zip(tokens, _LENGTHS, strict=True)])[None]
        row = lay_out(
            {"input_ids": ids, "labels": ids if chunks else None, **flat_bounds(_LENGTHS)}, shares_prefixes=shares
        )
        output = backbone.run(model, row, is_chunked=chunks)
        if not row.layout.uses:
            raise refusal(backbone, "it has an attention of its own, in which examples would see each other")
        return output

    def logits(tokens: Tensor, *, shares: bool = False) -> list[Tensor]:
        return list(flat(tokens, shares=shares)["logits"][0].split(_LENGTHS))

    alone = [row[:length] for row, length in zip(backbone.call_unchanged(model, rows), _LENGTHS, strict=True)]
    is_half = torch.is_autocast_enabled(device.type) or any(each.element_size() < 4 for each in model.parameters())
    is_rough = is_half or (device.type == "cuda" and torch.backends.cuda.matmul.allow_tf32)
    tolerance = 0.1 if is_rough else 1e-3
    together = logits(rows)
    if not _distance(together[1:], logits(others)[1:]) <= tolerance / 5:
        raise refusal(backbone, "changing one example of a flat row changes the logits of the next, so attention leaks")
    if not (distance := _distance(alone, together)) <= tolerance:
        raise refusal(backbone, f"the logits of a flat row are {distance:.1%} away from those of its examples alone")

    own_part = [each[_COMMON_PREFIX:] for each in (alone[0], alone[2])]
    shared = logits(rows, shares=True)
    shares = (
        _distance([*alone, *own_part], [*shared, shared[0][_COMMON_PREFIX:], shared[2][_COMMON_PREFIX:]]) <= tolerance
    )
    if not backbone.has_plain_head():
        return Abilities(shares, False)
    pairs = [(each[:-1].float(), row[1 : len(each)]) for each, row in zip(together, rows, strict=True)]
    expected = torch.cat([nn.functional.cross_entropy(*pair, reduction="none") for pair in pairs])
    chunked = flat(rows, chunks=True)
    found = torch.cat([chunked["target_losses"], chunked["loss"][None]]).float()
    return Abilities(
        shares, torch.allclose(found, torch.cat([expected, expected.mean()[None]]), tolerance / 10, tolerance / 10)
    )


def _distance(expected: list[Tensor], found: list[Tensor]) -> float:
    """The worst sequence's median relative error. Rounding can send the odd token to another expert."""

    def error(a: Tensor, b: Tensor) -> Tensor:
        a, b = (each.float() - each.float().mean(-1, keepdim=True) for each in (a, b))
        return ((a - b).norm(dim=-1) / a.norm(dim=-1).clamp(min=1e-20)).median()

    return torch.stack([error(a, b) for a, b in zip(expected, found, strict=True)]).max().item()
