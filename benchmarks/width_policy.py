"""Replays the demo's drafts against a Mac's cycle costs, to set `auto`'s width policy beside each fixed width.

    python -m benchmarks.width_policy

The drafter first drafts at every position of some real replies. Each way of choosing the width then walks
through those replies on a simulated clock, so the result does not depend on this machine.
"""

import argparse
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from random import Random

import mlx.core as mx
import numpy as np

from benchmarks.demo_accuracy import unseen
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import Mode, Request, SamplingParams
from clover_serve.decoding import sequence
from clover_serve.decoding.causal import decode_causal
from clover_serve.decoding.decoders import Decoders
from clover_serve.decoding.output import CycleResult
from clover_serve.decoding.sampling.params import ResolvedParams
from clover_serve.decoding.speculative.adaptive import AdaptiveDrafter
from clover_serve.decoding.speculative.base import BlockDrafter, DraftBlock, Drafter, TargetRows
from clover_serve.decoding.speculative.costs import Costs
from clover_serve.decoding.speculative.policy import WidthPolicy
from clover_serve.model.segment import Passes, run_alone
from clover_serve.model.state import int32
from clover_serve.store.names import DEMO
from tests.support.stack import load_decoders
from tools.demo import tasks

CYCLE = np.array([7.5, 8.4, 9.4, 10.0, 10.2, 10.8, 11.4, 11.7]) / 1000
PLAIN = 1 / 212
"""Published for the Kapitsa engine, on Clover and an M5 Max: a cycle of 1 to 8 rows, drafter included, and a
token without a drafter."""

DRAFT = CYCLE[0] - PLAIN
ROWS = len(CYCLE)


def verify_seconds(dead_share: float) -> np.ndarray:
    """[rows, live]. A row that the device marks dead still costs this share of a live one."""
    return CYCLE - DRAFT + dead_share * np.maximum(CYCLE[:, None] - CYCLE, 0)


@dataclass(frozen=True)
class Recording:
    """A reply, and the block that the drafter proposed at each of its positions."""

    settings: ResolvedParams
    reply: list[int]
    drafts: list[DraftBlock]  # drafts[n] has reply[n] as its anchor


class Recorder(Drafter):
    """A drafter that records each block and proposes none, so that there is one for every position."""

    def __init__(self, inner: BlockDrafter) -> None:
        self.inner = inner
        self.drafts: list[DraftBlock] = []

    def attach(self, seq: sequence.Sequence) -> None:
        self.inner.attach(seq)

    def on_prefill(self, rows: TargetRows, start: int, horizon: int) -> None:
        self.inner.on_prefill(rows, start, horizon)

    def on_verify(self, seq: sequence.Sequence, rows: TargetRows, kept: mx.array) -> object:
        return self.inner.on_verify(seq, rows, kept)

    def propose(self, seq: sequence.Sequence) -> Passes:
        self.drafts.append((yield from self.inner.queue_draft(seq)))
        return (yield from super().propose(seq))


class Player(BlockDrafter):
    """A drafter that replays a recording's blocks."""

    def __init__(self, recording: Recording, width: int) -> None:
        super().__init__(width)
        self.recording = recording
        self.passes = 0

    def draft(self, seq: sequence.Sequence) -> Passes[DraftBlock]:
        yield from ()
        self.passes += 1
        return self.recording.drafts[len(seq.reply.tokens) - 1]


def record(decoders: Decoders, source: Mode, request: Request) -> Recording:
    settings = decoders.resolve(request, "causal").settings
    seq = decoders.sequence(settings)
    recorder = Recorder(decoders.drafter(source, seq, ROWS))
    run_alone(decode_causal(seq, recorder, decoders.sampler.exact, decoders.sampler.exact))
    return Recording(settings, seq.reply.tokens, recorder.drafts)


def replay(
    decoders: Decoders,
    recording: Recording,
    width: int,
    wrap: Callable[[Player], Drafter],
    verify: np.ndarray,
) -> float:
    """The seconds that the reply takes after its first token. Only the target's pass is simulated."""
    seq, player, truth = decoders.sequence(recording.settings), Player(recording, width), recording.reply
    reply, drafter, total = seq.reply, wrap(player), 0.0
    reply.extend(truth[:1], [])
    while not reply.finish:
        start, passes = len(reply.tokens), player.passes
        seq.anchor = int32(truth[start - 1])
        chain = run_alone(drafter.propose(seq))
        rows, live = chain.tokens.size, chain.live.item()
        drafts, kept = chain.tokens.tolist()[1:live], 0
        while kept < len(drafts) and drafts[kept : kept + 1] == truth[start + kept : start + kept + 1]:
            kept += 1
        seconds = verify[rows - 1, live - 1] + DRAFT * (player.passes - passes)
        drafter.on_verify(seq, TargetRows(chain.tokens, mx.zeros((rows, 0)), None), int32(kept + 1))
        reply.extend(truth[start : start + kept + 1], [])
        reply.cycles, reply.last_cycle = reply.cycles + 1, CycleResult(rows, live, seconds)
        total += seconds
    return total


def rates(decoders: Decoders, recordings: Sequence[Recording], dead_share: float) -> dict[str, float]:
    """Simulated tokens per second. One policy serves all the replies, from cold, as in a server."""
    verify, tokens = verify_seconds(dead_share), sum(len(recording.reply) - 1 for recording in recordings)

    def rate(width: int, wrap: Callable[[Player], Drafter]) -> float:
        return tokens / sum(replay(decoders, recording, width, wrap, verify) for recording in recordings)

    def adaptive(free: bool) -> float:
        policy = WidthPolicy(Costs(verify, DRAFT), ROWS)
        return rate(ROWS, lambda player: AdaptiveDrafter(player, policy, free))

    kernels = decoders.target.kernels
    kernels.pipelined = True  # as on a Mac: the host fixes the rows, and the device says which are live
    found = {"plain": rate(1, lambda _: Drafter())}
    found |= {str(width): rate(width, lambda player: player) for width in range(2, ROWS + 1)}
    found |= {"adaptive": adaptive(free=False), "auto": adaptive(free=True)}
    kernels.pipelined = False
    return found


def margin(found: dict[str, float]) -> float:
    """How much faster `auto` is than the best fixed width."""
    return found["auto"] / max(rate for name, rate in found.items() if name not in ("adaptive", "auto")) - 1


def record_all(
    decoders: Decoders, model: Path, source: Mode, count: int, temperature: float
) -> list[Recording]:
    template = ChatTemplate((model / "chat_template.jinja").read_text(), Tokenizer.load(model))
    exchanges = [exchange for task in tasks.TASKS for exchange in unseen(task, count)]
    Random(0).shuffle(exchanges)
    prompts = [template.encode(exchange.conversation).tokens for exchange in exchanges]
    recordings = [
        record(decoders, source, Request(prompt, SamplingParams(temperature=temperature, seed=seed)))
        for seed, prompt in enumerate(prompts)
    ]
    mx.eval([recording.drafts for recording in recordings])
    return recordings


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, default=DEMO / "model")
    parser.add_argument("--drafter", type=Path, default=DEMO / "drafter")
    parser.add_argument("--sources", nargs="+", choices=("dflash", "spec"), default=["dflash", "spec"])
    parser.add_argument("--count", type=int, default=15, help="replies for each task")
    parser.add_argument("--temperature", type=float, default=0.6)
    args = parser.parse_args()

    decoders = load_decoders(
        args.model, drafter=args.drafter if "dflash" in args.sources else None, dtype="auto"
    )
    columns = ["plain", *map(str, range(2, ROWS + 1)), "adaptive", "auto", "auto over the best"]
    print("| Drafts | A dead row costs |", " | ".join(columns), "|\n" + "|---" * (len(columns) + 2) + "|")
    for source in args.sources:
        recordings = record_all(decoders, args.model, source, args.count, args.temperature)
        for dead_share in (0, 0.5, 1):
            found = rates(decoders, recordings, dead_share)
            cells = " | ".join(f"{rate:.0f}" for rate in found.values())
            print(f"| {source} | {dead_share:.0%} | {cells} | {margin(found):+.1%} |", flush=True)


if __name__ == "__main__":
    main()
