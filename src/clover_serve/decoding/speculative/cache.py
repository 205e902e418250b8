"""A drafter's KV cache for one sequence."""

import mlx.core as mx

from clover_serve.kernels.operands import MAX_DECODE_TOKENS
from clover_serve.model.draft.common import SAVED_TOKENS, KVCacheGroup, Window
from clover_serve.model.kv_cache import KVCache
from clover_serve.model.state import DrafterState, SequenceState, int32


class DrafterCache:
    """The cache of one group of a drafter's layers. It slides or grows, and is saved in restore points."""

    def __init__(self, group: KVCacheGroup, state: SequenceState) -> None:
        self.group = group
        self._state = state
        self.first = 0  # the host's copy of window.first
        self.window = group.new_window(self.first, state.capacity)

    def restore(self, drafter_state: DrafterState, end: int) -> None:
        """Without a saved state, as after a request that did not draft, it sees only what comes from `end` on."""
        rows = drafter_state.get(self.group.name)
        self.first = end - (0 if rows is None else KVCache(rows).capacity)
        self.window = self.group.new_window(self.first, self._state.capacity)
        if rows is not None:
            self.window = self.window.written(rows, self.window.first)

    def drafter_state(self, end: int) -> DrafterState:
        """The rows before `end` that a later draft can see, or the latest of them."""
        most = SAVED_TOKENS if self.group.sliding_window is None else self.group.sliding_window - 1
        if end <= self.first:
            return {}
        rows = self.window.cache.copy(max(end - most - self.first, 0), end - self.first).array
        if self.group.sliding_window is None:
            mx.eval(rows)  # or the next write would copy the whole cache
        return {self.group.name: rows}

    def make_room(self, least: int, most: int) -> None:
        """For a pass's rows after an anchor that lies between these positions."""
        cache, sliding_window = self.window.cache, self.group.sliding_window
        if sliding_window is None:
            if cache.capacity < self._state.capacity:
                self.window = self.window._replace(cache=cache.grown(self._state.capacity))
        elif most + MAX_DECODE_TOKENS - self.first > cache.capacity:
            # The rows still in view move to the front. Keys stay in time order, which a ring would not give.
            first = max(least - sliding_window + 1, 0)
            self.window, self.first = Window(cache.shifted(first - self.first), int32(first)), first

    def take_chunk(self, window: Window) -> None:
        """A sliding window waits for the first draft. Any other would keep a whole prompt's rows alive meanwhile."""
        self.window = window
        if self.group.sliding_window is None:
            mx.async_eval(window)
