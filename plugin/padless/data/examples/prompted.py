"""What rows with a prompt share on their way to examples: weights, `max_seq_len`, and the counts."""

import bisect
import copy
import itertools
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from padless.config.dataset import FinetuningConfig
from padless.data.examples.branches import Branches, longest_sequence, size_of
from padless.data.examples.chats.reading import read_weight
from padless.data.examples.columns import SequenceColumns, as_bytes, for_targets, read_columns, share_out
from padless.data.examples.encoded import FORK, MARGIN, WEIGHT, Encoded, RowLog, make_records
from padless.data.examples.encoder import Encoder
from padless.data.examples.fields import FieldRules, WatchedPreprocessing
from padless.data.examples.sequences import SequenceBuilder
from padless.data.examples.tokenizer import Tokenizer
from padless.data.sources.rows import Fields, Row
from padless.util.errors import BadRow, warn_once
from padless.util.ranges import bounds_of
from padless.util.templates import field_of, text_of

ContentT = TypeVar("ContentT")

WEIGHT_IS_ZERO = "its weight is 0"

_NOTHING_TO_TRAIN = "it has an empty prompt or response, or no token to train on"


@dataclass(slots=True)
class Draft(Generic[ContentT]):
    """A row with all done to it that comes before tokenising, which is done in batches."""

    content: ContentT
    counts: Counter[str]  # What is worth telling about the row. It enters the log only if the row is kept.
    weight: float = 1.0
    why_dropped: str = ""
    margin: float = 0.0


class Fitted(NamedTuple):
    """What is left of a row within `max_seq_len`."""

    tree: Branches  # It is empty if the row is dropped.
    reason: str = ""  # Why it is not the whole row.


class _KeptRow(NamedTuple):
    row: int
    tree: Branches
    weight: float
    margin: float
    columns: bytes | None


def shorten_field(fields: Fields, name: str, fits: Callable[[Fields], bool]) -> Fields:
    """Returns the row with as much of the field's beginning as fits, or with none of it."""
    text = text_of(fields, name)

    def keeping(characters: int) -> Fields:
        shorter = copy.copy(fields)
        shorter[name] = text[:characters]
        return shorter

    return keeping(bisect.bisect_left(range(1, len(text)), True, key=lambda size: not fits(keeping(size))))


class PromptedEncoder(Encoder, Generic[ContentT]):
    """Turns each row of a prompt and its answers into one example, whose sequences fit `max_seq_len`.

    A subclass says how a row becomes a draft that holds `ContentT`, how drafts become trees, and how a tree is cut.
    """

    config: FinetuningConfig

    def __init__(self, config: FinetuningConfig, tokenizer: Tokenizer) -> None:
        super().__init__(config, tokenizer)
        if config.eos_token_id not in (None, tokenizer.eos):
            warn_once(f"`eos_token_id` has no effect in fine-tuning, as in Foundry. Responses end in {tokenizer.eos}.")
        self.preprocessing = WatchedPreprocessing(config.preprocessing_fn, FieldRules(config))
        self.builder = SequenceBuilder(config, tokenizer)
        self.chat_template_text = self.builder.chat_template.text

    @abstractmethod
    def _render(self, fields: Fields) -> Draft[ContentT]:
        """Reads a row, and writes its chats as text. Raises `BadRow` for one that cannot be trained."""

    @abstractmethod
    def _tokenise(self, contents: list[ContentT]) -> list[Branches]:
        """Returns the whole tree of each draft's content."""

    @abstractmethod
    def _truncate(self, tree: Branches, limit: int) -> Branches:
        """Cuts a tree's sequences to `limit` tokens."""

    def _without_oldest_turns(self, fields: Fields) -> Branches | None:
        """Returns the tree of a chat's latest exchanges that fit, or None where the row has no turns to drop."""
        return None

    def _truncate_row(self, fields: Fields, tree: Branches, limit: int) -> Branches:
        """Brings the tree of this row within `limit` tokens. A subclass may shorten the row instead of its tokens."""
        return self._truncate(tree, limit)

    def encode(self, rows: Iterable[Row], file: int, name: str) -> Encoded:
        row_log = RowLog()
        good_rows = list(self.good_rows(rows, self._draft, file, name, row_log))
        whole_trees = self._tokenise([draft.content for _, _, draft in good_rows])
        kept = []
        for (row, fields, draft), whole in zip(good_rows, whole_trees, strict=True):
            try:
                fitted = Fitted([], draft.why_dropped) if draft.why_dropped else self._fit(whole, fields, name, row)
                is_kept = any(branch.is_trained for branch in fitted.tree)
                columns = self._columns_of(fields, whole, fitted.tree) if is_kept and self.config.columns else None
            except BadRow as fault:
                self.refuse(fault, row, file, name, row_log)
                continue
            tokens_read = size_of(whole)
            row_log.counts["read"] += tokens_read
            if not is_kept:
                row_log.counts.update(+Counter(rows_with_weight=draft.counts["rows_with_weight"]))
                row_log.note(file, row, "dropped", tokens_read, fitted.reason or _NOTHING_TO_TRAIN)
                continue
            tokens_lost = tokens_read - size_of(fitted.tree)
            if tokens_lost > 0:
                row_log.note(file, row, "truncated", tokens_lost, fitted.reason)
            row_log.counts.update(+draft.counts)  # The plus leaves out counts of 0.
            kept.append(_KeptRow(row, fitted.tree, draft.weight, draft.margin, columns))
        return _as_arrays(kept, self.tokenizer, file, row_log)

    def _columns_of(self, fields: Fields, whole: Branches, fitted: Branches) -> bytes:
        """Returns the columns of a row's sequences, for the targets that are left of them."""
        values = read_columns(fields, self.config.columns)
        counts = [int(branch.trained().sum()) for branch in fitted]
        if not any(isinstance(value, list) for value in values.values()):
            return as_bytes([SequenceColumns(values, {})] * len(fitted))
        columns = share_out(values, [branch.trained() for branch in whole])
        # Otherwise a cut takes only the last targets of a sequence.
        may_lose_others = self.config.truncate_field or self.config.overlong == "drop_oldest_turns"
        lengths = [
            (len(numbers), count)
            for own, count in zip(columns, counts, strict=False)
            for numbers in own.token_values.values()
        ]
        if len(fitted) != len(whole) or any(had < left or (had > left and may_lose_others) for had, left in lengths):
            raise BadRow(
                "The row is shortened to fit `max_seq_len`, so its lists in `columns` no longer line up. Raise that, "
                "or set `overlong: drop`."
            )
        return as_bytes([for_targets(own, 0, count) for own, count in zip(columns, counts, strict=True)])

    def is_read_as_before(self, fields: Fields, rules_version: int) -> bool:
        # A chat's tokens also depend on how it is written and tokenised, so a store of chats is always made again.
        return not self._draft(fields).counts["chats"]

    def _draft(self, fields: Fields) -> Draft[ContentT]:
        if truncate_field := self.config.truncate_field:
            text_of(fields, truncate_field)  # It must be there, and be text.
            if truncate_field not in fields:
                raise BadRow(f"`truncate_field: {truncate_field}` must name a field at the top of the row.")
        draft = self._render(fields)
        weight = self.row_weight(fields)
        if weight is not None:
            draft.counts["rows_with_weight"] += 1
            draft.weight = weight
            if weight == 0:
                draft.why_dropped = WEIGHT_IS_ZERO
        return draft

    def row_weight(self, fields: Fields) -> float | None:
        """Returns the value of the row's `weight_field`, or None if it has none."""
        name = self.config.weight_field
        if not name:
            return None
        try:
            value = field_of(fields, name)
        except BadRow:  # A row need not have the field.
            return None
        return None if value in (None, "") else read_weight(value, f"The field `{name}`")

    def _tree_of(self, fields: Fields) -> Branches:
        return self._tokenise([self._draft(fields).content])[0]

    def _fits(self, tree: Branches) -> bool:
        limit = self.config.max_seq_len
        if self.config.decoder_only_format or not tree[0].targets:
            return longest_sequence(tree) <= limit
        # An encoder and a decoder each have `max_seq_len` to themselves.
        prompt_length = tree[0].targets[0][0]
        return max(prompt_length, tree[0].end - prompt_length) <= limit

    def _fit(self, whole: Branches, fields: Fields, name: str, row: int) -> Fitted:
        """Brings a row within `max_seq_len`: first by `truncate_field`, then as `overlong` says."""
        if self._fits(whole):
            return Fitted(whole)
        config, tree = self.config, whole
        if config.truncate_field:
            fields = shorten_field(fields, config.truncate_field, lambda shorter: self._fits(self._tree_of(shorter)))
            tree = self._tree_of(fields)
            if self._fits(tree):
                return Fitted(tree, f"`{config.truncate_field}` was shortened to fit `max_seq_len`")
        if config.overlong == "drop_oldest_turns":
            tree = self._without_oldest_turns(fields) or tree
            if self._fits(tree):
                return Fitted(tree, "its oldest turns did not fit `max_seq_len`")

        length, limit = longest_sequence(whole), config.max_seq_len
        if config.overlong == "error":
            raise self.too_long(name, row, length)
        reason = f"{length} tokens are over `max_seq_len` of {limit}"
        if config.overlong == "drop":
            return Fitted([], reason)
        tree = self._truncate_row(fields, tree, limit)
        if not any(branch.targets for branch in tree):
            reason = f"the prompt alone fills `max_seq_len` of {limit}"
        return Fitted(tree, reason)


def _as_arrays(kept: list[_KeptRow], tokenizer: Tokenizer, file: int, row_log: RowLog) -> Encoded:
    """Lays the rows' trees end to end, and adds them to the counts."""
    bounds = bounds_of([size_of(row.tree) for row in kept])
    all_tokens = itertools.chain.from_iterable(branch.tokens for row in kept for branch in row.tree)
    tokens = np.fromiter(all_tokens, tokenizer.dtype, bounds[-1])
    mask = np.zeros(len(tokens), bool)
    forks = []
    weighted_runs = []
    offset = 0
    for _, tree, row_weight, *_ in kept:
        for index, branch in enumerate(tree):
            if index > 0:
                forks.append((offset, branch.common))
            origin = offset - branch.common  # Add it to a position in the sequence to get one in `tokens`.
            for start, end, target_weight in branch.targets:
                first, last = origin + max(start, 1), origin + end  # Nothing predicts the first token.
                mask[first:last] = True
                weight = target_weight * row_weight
                if weight != 1 and last > first:
                    weighted_runs.append((first, last - first, weight))
            offset += len(branch.tokens)

    def count_per_example(flags: np.ndarray) -> np.ndarray:
        return np.diff(bounds_of(flags)[bounds])

    has_trained_eos = count_per_example(mask & (tokens == tokenizer.eos)) > 0
    row_log.counts.update(examples=len(kept), with_trained_eos=int(has_trained_eos.sum()))
    margins = [(bounds[index], row.margin) for index, row in enumerate(kept) if row.margin]
    row_log.counts.update(+Counter(forks=len(forks), weighted_replies=len(weighted_runs), margins=len(margins)))
    records = make_records(
        row_log,
        row=[row.row for row in kept],
        file=file,
        offset=bounds[:-1],
        length=np.diff(bounds),
        trained=count_per_example(mask),
    )
    return Encoded(
        records,
        tokens,
        mask,
        row_log,
        np.array(forks, FORK),
        np.array(weighted_runs, WEIGHT),
        np.array(margins, MARGIN),
        [row.columns for row in kept if row.columns is not None],
    )
