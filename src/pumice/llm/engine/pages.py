"""Lends the cache's pages and slots to sequences, and keeps ended ones for their prefixes."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from pumice.llm.models.caches import PAGE

_FIRST_PAGES, _FIRST_SLOTS = 16, 2  # a size of 1 would get a plan of its own
_KEPT_PAGES = 16384 // PAGE  # up to this size, the cache grows rather than forget a prefix


@dataclass(eq=False)
class Lease:
    slot: int
    pages: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    """Those that the cache holds."""


class Pages:
    def __init__(
        self, most: int, slots: int, reserve: Callable[[int, int], None], *, is_recurrent: bool
    ) -> None:
        """`reserve` makes room for a count of pages and one of slots.

        A recurrent model has a state, which cannot go back to an earlier token.
        """
        self._most, self._most_slots, self._reserve = most, slots, reserve
        self._is_recurrent = is_recurrent
        self.size, self._slots = 0, _FIRST_SLOTS
        self._users = Counter[int]()
        self._free: list[int] = []
        self._active: set[Lease] = set()
        self._ended: list[Lease] = []
        """The oldest first."""

    @property
    def in_use(self) -> int:
        """The pages of sequences that have not ended."""
        return len({page for lease in self._active for page in lease.pages})

    def can_hold(self, *more: int) -> bool:
        """So many more tokens of each of some sequences."""
        return self.in_use + sum(-(-tokens // PAGE) for tokens in more) <= self._most

    def lease(self, prefix: Sequence[int] = ()) -> Lease:
        """It starts with as much of `prefix` as the cache has."""
        if self._is_recurrent:
            usable = [x for x in self._ended if _common(x.tokens, prefix) == len(x.tokens)]
            best = max(usable, key=lambda x: len(x.tokens), default=None)
            lease = best or Lease(self._slot())
            self._ended = [x for x in self._ended if x is not best]
        else:
            lease = self._sharing(prefix, [*self._ended, *self._active])
        self._active.add(lease)
        return lease

    def _sharing(self, prefix: Sequence[int], others: Iterable[Lease]) -> Lease:
        found = ((_common(other.tokens, prefix) // PAGE, other.pages) for other in others)
        count, pages = max(found, default=(0, []))
        self._users.update(pages[:count])
        return Lease(0, pages[:count], list(prefix[: count * PAGE]))

    def _slot(self) -> int:
        if self._ended and len(self._active) + len(self._ended) >= self._most_slots:
            self._forget(self._ended[0])
        taken = {lease.slot for lease in (*self._active, *self._ended)}
        slot = min(set(range(len(taken) + 1)) - taken)
        if slot >= self._slots:
            self._reserve(self.size, slot + 1)
            self._slots = slot + 1
        return slot

    def extend(self, lease: Lease, tokens: int) -> bool:
        """To hold as many in all. It gives False if other sequences have the pages."""
        while (missing := -(-tokens // PAGE) - len(lease.pages)) > len(self._free):
            if self._ended and self.size >= min(_KEPT_PAGES, self._most):
                self._forget(self._ended[0])
            elif self.size < self._most:
                self._grow(missing - len(self._free))
            else:
                return False
        for _ in range(missing):
            lease.pages.append(page := self._free.pop())
            self._users[page] = 1
        return True

    def _grow(self, least: int) -> None:
        size = min(self._most, max(self.size + least, self.size * 3 // 2, _FIRST_PAGES))
        self._reserve(size, self._slots)
        self._free[:0] = reversed(range(self.size, size))
        self.size = size

    def end(self, lease: Lease) -> None:
        self._active.remove(lease)
        self._ended.append(lease)
        if len(self._ended) > self._most_slots or not lease.tokens:
            self._forget(self._ended[0] if lease.tokens else lease)

    def _forget(self, lease: Lease) -> None:
        self._ended.remove(lease)
        self._users.subtract(lease.pages)
        self._free += (page for page in lease.pages if not self._users[page])


def _common(some: Sequence[int], others: Sequence[int]) -> int:
    """The length of their common prefix."""
    pairs = enumerate(zip(some, others, strict=False))
    return next((i for i, (a, b) in pairs if a != b), min(len(some), len(others)))
