"""The log statistics that default settings depend on."""

from typing import NamedTuple


class LogProfile(NamedTuple):
    """Statistics of the training events, excluding outlier users (bots). Held-out events never affect defaults.

    Attributes:
        users: Number of users.
        items: Number of items.
        events: Number of events.
        repeat_rate: Fraction of a user's events that repeat an earlier item, averaged over users.
        timed: Whether the log has timestamps.
        tie_share: Fraction of events in the same visit as the previous event, if whole visits are held out.
        kinds: The event types.
    """

    users: int
    items: int
    events: int
    repeat_rate: float
    timed: bool = False
    tie_share: float = 0.0
    kinds: tuple[str, ...] = ()

    @property
    def long_histories(self) -> bool:
        """Whether users average at least 30 events."""
        return self.events >= 30 * self.users

    @property
    def large_catalogue(self) -> bool:
        """Whether there are over 50,000 items. The full softmax and the dense table update then dominate a step."""
        return self.items > 50_000
