"""Which source each place of a mixture is drawn from. Sources take turns evenly, each at its own rate."""

import numpy as np

from padless.order.mixtures import Mixture
from padless.util.ranges import expand

_LATEST_PHASE = 0.999  # Below 1, so that a source's draws all fall within their epoch.
_PHASE_OF_EMPTY_PLACES = 0.5 + 1e-6  # They lose every tie, whatever the rounding.


def _merge(rates: np.ndarray, phases: np.ndarray, first: int, end: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Merge the sources' draws in order of time. A source's draw number j falls at the time (j + phase) / rate.

    Returns the source and the j of the draws from `first` to `end`, and how many draws each source had before.
    """
    times = np.array([[first - len(rates)], [end + len(rates)]]) / rates.sum()
    low, high = np.maximum(np.ceil(times * rates - phases), 0).astype(np.int64)
    sources, draws = expand(high - low)
    draws += low[sources]
    order = np.argsort((draws + phases[sources]) / rates[sources], kind="stable")
    earlier, wanted = order[: first - low.sum()], order[first - low.sum() : end - low.sum()]
    return sources[wanted], draws[wanted], low + np.bincount(sources[earlier], minlength=len(rates))


def _apportion(rates: np.ndarray, phases: np.ndarray, places: int) -> np.ndarray:
    return _merge(rates, phases, places, places)[2] if places else np.zeros(len(rates), np.int64)


class Interleaving:
    """The turns of a mixture's sources. Positions count each source's places from the beginning of its first pass."""

    def __init__(self, mixture: Mixture) -> None:
        self._mixture, shares = mixture, mixture.shares
        rates = np.array([share.rate for share in shares])
        is_whole = np.array([share.quota is not None for share in shares])
        self._whole_rates, self._other_rates = (rates * is_whole).astype(np.int64), rates * ~is_whole
        self._quotas = np.array([share.quota or 0 for share in shares])
        self._starts = np.array([share.cursor.position for share in shares])
        self._owed = np.array([share.cursor.owed for share in shares])
        # A source that earlier mixtures have left short has its turn sooner.
        self._phases = np.clip(0.5 - self._owed, 0, _LATEST_PHASE)

    def spans(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return each source's position as its part of an epoch begins, and as it ends."""
        return self._starts if epoch == self._mixture.epoch else self._after(epoch - 1), self._after(epoch)

    def filled_places(self, epoch: int) -> int:
        """Count the places of an epoch that hold something. Any others stand at its end."""
        low, high = self.spans(epoch)
        return self._offset(epoch) + int((high - low).sum())

    def positions(self, epoch: int, place: int) -> np.ndarray:
        """Return the position of every source before this place."""
        low, high = self.spans(epoch)
        return low + _apportion(high - low, self._phases, min(place, self.filled_places(epoch)) - self._offset(epoch))

    def owed(self, positions: np.ndarray) -> np.ndarray:
        """Return by how many places each source is short of its share, once the sources are at these positions."""
        if not self._other_rates.any():
            return self._owed
        drawn = (positions - self._starts) * (self._other_rates > 0)
        return self._owed + drawn.sum() * self._other_rates / self._other_rates.sum() - drawn

    def draws(self, places: np.ndarray, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the source of each of these ascending, filled places, and its position in that source."""
        if not len(places):
            return places, places
        (low, high), places = self.spans(epoch), places - self._offset(epoch)
        sources, draws, _ = _merge(high - low, self._phases, int(places[0]), int(places[-1]) + 1)
        sources, draws = sources[places - places[0]], draws[places - places[0]]
        return sources, low[sources] + draws

    def _after(self, epoch: int) -> np.ndarray:
        mixture, later_epochs = self._mixture, epoch - self._mixture.epoch
        whole = self._quotas + later_epochs * self._whole_rates
        others = mixture.first_size - mixture.place + later_epochs * mixture.size - int(whole.sum())
        rates, phases = self._other_rates, self._phases
        if mixture.empty_rate:  # Empty places take their turns like one more source.
            rates, phases = np.append(rates, mixture.empty_rate), np.append(phases, _PHASE_OF_EMPTY_PLACES)
        return self._starts + whole + _apportion(rates, phases, others)[: len(whole)]

    def _offset(self, epoch: int) -> int:
        return self._mixture.place if epoch == self._mixture.epoch else 0
