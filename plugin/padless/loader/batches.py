"""A rank's part of a step, as a batch."""

from padless.batches.collators import Collator, filler
from padless.batches.flat import Batch
from padless.batches.tally import TALLY, Tally
from padless.feeds.feed import RankSequences


def make_batch(own: RankSequences, collator: Collator, epoch: int) -> Batch:
    batch, targets = collator(own.sequences, epoch) if own.sequences else (filler(collator), [])
    lengths = [len(each.tokens) for each in own.sequences]
    batch[TALLY] = Tally(lengths, targets, own.sources, own.peers, own.step_has_targets, own.ledger)
    return batch
