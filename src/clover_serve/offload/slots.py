"""The expert cache's replacement policy: least frequently used, with decay. It handles numbers only."""

import numpy as np
import numpy.typing as npt

Ids = npt.NDArray[np.intp]

NO_SLOT = -1
HALF_LIFE = 32
"""In rows: how soon a use stops counting. A prompt thus leaves the experts of its last lines."""


class SlotTable:
    """Which slot holds each of one layer's experts, and how much each has been used.

    Each layer has its own. In one pool, the layers' fixed order would evict each just before its turn.
    """

    def __init__(self, experts: int, count: int) -> None:
        self.count = count
        self.slot_of: Ids = np.full(experts, NO_SLOT)  # by expert. Set only once a slot holds all of it
        self._uses = np.zeros(experts)

    def record(self, ids: Ids, routed: npt.NDArray[np.bool_]) -> Ids:
        """Count the uses in `ids` [rows, top k] where `routed` is true. Returns the experts, each once."""
        rows, _ = np.nonzero(routed)
        self._uses *= 0.5 ** (len(ids) / HALF_LIFE)
        self._uses += np.bincount(ids[routed], 0.5 ** ((len(ids) - rows) / HALF_LIFE), self._uses.size)
        return np.unique(ids[routed])

    def make_room(self, wanted: Ids) -> tuple[Ids, Ids]:
        """Returns those of `wanted` that are to enter, and a slot for each, which now counts as empty.

        If the wanted all fit, they all enter or stay. If not, they compete with the others.
        """
        held = self.slot_of != NO_SLOT
        claims = np.where(held, self._uses, -np.inf)
        claims[wanted] = np.inf if wanted.size <= self.count else self._uses[wanted]
        best = np.argsort(-claims, kind="stable")[: self.count]
        staying, entering = best[held[best]], best[~held[best] & (claims[best] > -np.inf)]
        empty = np.ones(self.count, bool)
        empty[self.slot_of[staying]] = False
        held[staying] = False
        self.slot_of[held] = NO_SLOT
        return entering, np.flatnonzero(empty)[: entering.size]
