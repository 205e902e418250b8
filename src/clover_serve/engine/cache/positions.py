"""Where a prompt gets restore points. Recurrent state cannot be rewound, so a later prompt resumes only at one."""

from collections.abc import Sequence

BEFORE_SYSTEM_END = 512
"""Agents end their system prompt with the date and the folder, which differ between conversations."""

STRIDE = 16384
"""No edit to a long prompt loses more than this many tokens before it."""

SHORT = 64
"""Prefilling this many tokens costs less than a point, a wait or a read from disk."""

LONG_MESSAGE, QUESTION_SHARE = 512, 12
"""A long last message may be a document and a question. It gets a point before the last twelfth of the prompt."""


def restore_positions(asked: Sequence[int], length: int, restored: int, shared: int) -> list[int]:
    """The most useful first. `shared` is how far the prompt agrees with earlier ones."""
    positions = sorted((position for position in asked if 0 < position < length), reverse=True)
    last_message = positions[1] if len(positions) > 1 else 0
    if positions and positions[-1] > 2 * BEFORE_SYSTEM_END:
        positions.append(positions[-1] - BEFORE_SYSTEM_END)
    if not positions or positions[0] < length - SHORT:
        positions.insert(0, length - 1)  # for the same prompt again
    if restored + SHORT < shared < length and not any(0 <= shared - each <= SHORT for each in positions):
        positions.append(shared)  # prompts have parted ways here once, and may again
    if (question := length - length // QUESTION_SHARE) > max(restored, last_message) + LONG_MESSAGE:
        positions.append(question)
    return list(dict.fromkeys([*positions, *range(STRIDE, length, STRIDE)]))


def system_end(asked: Sequence[int]) -> int:
    return min(asked) if len(asked) > 1 else 0


def last_turn(asked: Sequence[int], length: int) -> int:
    """Where the part begins that a client may send differently next time: the reply, and any later user message.

    The first user message does not count, as that is what tells conversations apart.
    """
    positions = sorted(position for position in asked if position < length)
    return positions[-2] if len(positions) > 2 else positions[-1] if positions else length - 1
