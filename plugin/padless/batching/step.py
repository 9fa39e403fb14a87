"""One step of a loop of one's own, and the rule that says when it has been taken."""

from collections.abc import Iterable, Iterator
from typing import overload

from padless.batching.flat import Batch
from padless.batching.timeline import Position
from padless.util.errors import PadlessError

__all__ = ["Step"]


class Cursor:
    """The first step that has not been taken. Every loop reads it, and so does the saved state."""

    def __init__(self) -> None:
        self.position = Position()
        self.loads = 0  # How many states have been loaded.

    def load(self, position: Position) -> None:
        self.position = position
        self.loads += 1


class Offer:
    """Follows the step at the cursor from when a loop gives it. As a context, it lasts while that loop waits."""

    def __init__(self, cursor: Cursor, following: Position) -> None:
        self._cursor, self._position, self._following = cursor, cursor.position, following
        self._loads_when_given = self._loads = cursor.loads
        self._handed_out: set[int] = set()
        self._has_taken = self._is_loop_waiting = False

    def __enter__(self) -> "Offer":
        self._is_loop_waiting = True
        return self

    def __exit__(self, *error: object) -> None:
        self._is_loop_waiting = False

    def hand_out(self, indices: Iterable[int], microbatch_count: int) -> None:
        """Note that the caller gets these microbatches, and take the step if no others are left."""
        cursor = self._cursor
        if self._loads != cursor.loads:  # What was handed out before a roll-back no longer counts.
            self._loads, self._handed_out = cursor.loads, set()
        if cursor.position != self._position:
            if self._is_loop_waiting and not self._has_taken and self._loads_when_given == cursor.loads:
                raise PadlessError(
                    "Another loop over these `Steps` has taken this step, so it would be trained twice. Go through a "
                    "step's microbatches before you ask another loop for a step."
                )
            return
        self._handed_out.update(indices)
        if len(self._handed_out) == microbatch_count:
            self._take()

    def move_on(self) -> bool:
        """Take the step, since its loop asks for the next. Tell whether that next one is still the right one."""
        if self._loads_when_given != self._cursor.loads:
            return False
        if self._cursor.position == self._position:
            self._take()
        return self._cursor.position == self._following

    def _take(self) -> None:
        self._cursor.position, self._has_taken = self._following, True


class Step:
    """This rank's microbatches of one optimizer update. Every rank has as many, and a skipped step has none.

    Attributes:
        targets: The trained tokens of the whole step, over all ranks. For preferences, its pairs.
    """

    def __init__(self, microbatches: list[Batch], targets: int, offer: Offer) -> None:
        self._microbatches, self._offer = microbatches, offer
        self.targets = targets

    def __len__(self) -> int:
        self._take_if_empty()
        return len(self._microbatches)

    @overload
    def __getitem__(self, index: int) -> Batch: ...

    @overload
    def __getitem__(self, index: slice) -> list[Batch]: ...

    def __getitem__(self, index: int | slice) -> Batch | list[Batch]:
        count = len(self._microbatches)
        indices = range(count)[index]
        self._offer.hand_out(indices if isinstance(indices, range) else [indices], count)
        return self._microbatches[index]

    def __iter__(self) -> Iterator[Batch]:
        self._take_if_empty()
        for index in range(len(self._microbatches)):
            yield self[index]

    def _take_if_empty(self) -> None:
        """A skipped step has nothing to hand out, so it is taken once the caller has seen that."""
        if not self._microbatches:
            self._offer.hand_out([], 0)
