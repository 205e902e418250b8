"""What DFlash2's selector gains by learning from replies, and what that costs.

    python -m benchmarks.learning_selector gain --drafter FOLDER/drafter   # counted, on the demo model
    python -m benchmarks.learning_selector cost                            # at the true shape

FOLDER is that of `benchmarks.demo_tuning`, whose drafter was trained for other tasks. Without `--drafter`, the demo's
own is used. `gain` serves the same requests in `auto` with learning and without, and prices their cycles as
`benchmarks.edit_replay` does.
"""

import argparse
import sys
import time
from pathlib import Path
from random import Random
from types import SimpleNamespace
from unittest import mock

import mlx.core as mx
import numpy as np

from benchmarks.demo_accuracy import unseen
from benchmarks.edit_replay import DRAFT_MS, ROWS, Tally, cycle_costs
from benchmarks.launch_count import count_launches
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.decoding.speculative import dflash2
from clover_serve.decoding.speculative.dflash2 import BATCH, EdgeSelector, Lattice, Learnt
from clover_serve.decoding.speculative.policy import COPY_WIDTHS, WidthPolicy
from clover_serve.store.names import DEMO
from tests.support import stack
from tools.demo import tasks

VOCABULARY, RANK, CANDIDATES = 248_320, 256, 16
BYTES_PER_MS, LAUNCH_MS = 522e6, 0.0025
"""An M5 Max's sustained memory traffic, and a small launch."""


def serve(drafter: Path, prompts: list[tuple[int, ...]]) -> tuple[Tally, list[list[int]]]:
    decoders = stack.load_decoders(DEMO / "model", drafter=drafter, dtype="auto")
    decoders.target.kernels.pipelined = True
    seconds = cycle_costs(COPY_WIDTHS[-1]).verify
    decoders.policies["dflash"] = WidthPolicy(stack.FixedCosts(seconds, DRAFT_MS / 1000), ROWS)
    tally, replies = Tally(), []
    for seed, prompt in enumerate(prompts):
        segments = []
        settings = {"temperature": 0.6, "seed": seed, "presence_penalty": 0, "repetition_penalty": 1}
        reply = stack.generate(decoders, prompt, segments, **settings)
        # The pipeline builds one cycle too many.
        verifies = [segment for segment in segments if segment.kind == "decode"][: reply.cycles]
        drafts = min(sum(segment.kind == "block" for segment in segments), reply.cycles)
        tally.seconds += sum(seconds[each.tokens.size - 1, each.live.item() - 1] for each in verifies)
        tally.seconds += drafts * DRAFT_MS / 1000
        tally.tokens, tally.cycles = tally.tokens + len(reply.tokens) - 1, tally.cycles + reply.cycles
        replies.append(reply.tokens)
    return tally, replies


def gain(drafter: Path, count: int) -> None:
    model = DEMO / "model"
    template = ChatTemplate((model / "chat_template.jinja").read_text(), Tokenizer.load(model))
    exchanges = [exchange for task in tasks.TASKS for exchange in unseen(task, count)]
    Random(1).shuffle(exchanges)
    prompts = [template.encode(exchange.conversation).tokens for exchange in exchanges]
    with mock.patch.object(dflash2, "BATCH", sys.maxsize):
        fixed, wanted = serve(drafter, prompts)
    learning, replies = serve(drafter, prompts)
    changed = sum(a != b for a, b in zip(replies, wanted, strict=True))
    print(
        f"{len(replies)} replies, {fixed.tokens} tokens; {changed} changed. Tokens a cycle, and modelled tok/s:"
    )
    print(f"fixed {fixed}; learning {learning} ({fixed.seconds / learning.seconds - 1:+.1%} before its cost)")


def cost() -> None:
    """Nothing is computed: the host's part is timed, and the device's is counted."""
    book, unseen_tokens = mx.zeros((VOCABULARY, RANK), mx.bfloat16), mx.ones(VOCABULARY)
    learnt = Learnt(book, book, unseen_tokens, unseen_tokens)
    columns, head = mx.zeros((ROWS - 1, CANDIDATES), mx.int32), mx.arange(VOCABULARY)
    drafts = [(columns + 0, mx.zeros(columns.shape), mx.zeros((ROWS - 1, RANK))) for _ in range(BATCH)]

    def update(learnt: Learnt, head: mx.array, drafts: list[tuple[mx.array, ...]]) -> Learnt | None:
        selector = SimpleNamespace(learnt=learnt, _graded=[], project=lambda hidden: hidden @ mx.eye(RANK))
        for columns, logits, hidden in drafts:
            result = EdgeSelector.grade(selector, Lattice(head[columns], logits, hidden), [1, 2, 3, 4])
        return result

    times = []
    for _ in range(21):
        start = time.process_time()
        update(learnt, head, drafts)
        times.append(1000 * (time.process_time() - start))
    launches, moved = count_launches(update, learnt, head, drafts).total(), 4 * book.nbytes
    host, device = np.median(times), launches * LAUNCH_MS + moved / BYTES_PER_MS
    print(
        f"An update, every {BATCH} drafts: {launches} launches, {moved / 1e6:.0f} MB moved, {host:.2f} ms of the host."
    )
    print(
        f"A draft: {device / BATCH:.3f} ms of an M5 Max (projected), and {host / BATCH:.3f} ms of this host."
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("test", choices=("gain", "cost"))
    parser.add_argument("--drafter", type=Path, default=DEMO / "drafter")
    parser.add_argument("--count", type=int, default=30, help="replies for each task")
    args = parser.parse_args()
    gain(args.drafter, args.count) if args.test == "gain" else cost()


if __name__ == "__main__":
    main()
