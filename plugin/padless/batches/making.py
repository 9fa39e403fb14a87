"""A rank's share of a step, as the batch that Composer gets."""

from padless.batches.collators import Batch, Collator, filler
from padless.batches.tally import TALLY, Tally
from padless.feeds.feed import Share


def make_batch(share: Share, collator: Collator, epoch: int) -> Batch:
    batch, targets = collator(share.sequences, epoch) if share.sequences else (filler(collator), [])
    lengths = [len(each.tokens) for each in share.sequences]
    batch[TALLY] = Tally(lengths, targets, share.sources, share.peers, share.step_has_targets, share.ledger)
    return batch
