"""The teacher: the target, which answers prompts, gives its aux hidden states, and measures a drafter."""

import gc
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import mlx.core as mx
import numpy as np
from tqdm import tqdm

from clover_serve.core import EngineOptions, Request, SamplingParams
from clover_serve.decoding.output import SequenceOutput
from clover_serve.engine import startup
from clover_serve.model.draft.dflash2 import DFlash2
from clover_serve.model.segment import Segment, run_alone
from clover_serve.model.state import int32
from clover_serve.weights.checkpoint import Checkpoint
from .samples import Sample, oldest_seen


class Example(NamedTuple):
    """A tokenized prompt, with its reply if that is given."""

    prompt: tuple[int, ...]
    reply: tuple[int, ...] | None = None  # None: the target writes it
    thinking_off: bool = False


class Teacher:
    """The target, loaded as the server loads it. As a context manager, it gives the memory back at its end."""

    def __init__(self, options: EngineOptions, max_tokens: int) -> None:
        kernels = startup.start_kernels(options)
        release_memory()
        checkpoint = Checkpoint.open(options, kernels)
        assert isinstance(checkpoint.dflash, DFlash2)
        self.config = checkpoint.dflash.config
        self.max_tokens = max_tokens
        self.decoders, _ = startup.load(checkpoint, options)
        startup.warm_up(self.decoders)

    def __enter__(self) -> "Teacher":
        return self

    def __exit__(self, *error: object) -> None:
        self.decoders.target.kernels.forget_traces()
        del self.decoders
        release_memory()

    def answer(self, example: Example, width: int | None = None) -> SequenceOutput:
        """With the model's own sampling and controls. With a `width`, every cycle verifies that many rows."""
        request = Request(
            example.prompt,
            SamplingParams(max_tokens=self.max_tokens, seed=hash(example.prompt) % 2**32, draft_width=width),
            thinking_off=example.thinking_off,
        )
        order = self.decoders.resolve(request, "dflash" if width else "auto")
        seq = self.decoders.sequence(order.settings)
        run_alone(order.decoder(seq))
        return seq.reply

    def tokens_per_cycle(self, examples: Sequence[Example], label: str) -> float:
        """At the widest verify, so that the figure does not depend on this machine's speed."""
        width = self.decoders.adaptive_rows("dflash")
        counts = [self.answer(example, width).timings for example in tqdm(examples, label, unit="prompt")]
        cycles = sum(count.cycles for count in counts)
        return sum(count.predicted_n - 1 for count in counts) / cycles if cycles else 1.0

    def record(self, example: Example, path: Path) -> Sample:
        """The aux hidden states come from a second pass, which is quick, as it takes the reply in chunks."""
        reply = self.answer(example).tokens if example.reply is None else example.reply
        tokens, first = [*example.prompt, *reply], oldest_seen(self.config, len(example.prompt))
        target, start, aux_hidden = self.decoders.target, 0, []
        state = target.new_state(len(tokens))
        while start < len(tokens):
            end = self.decoders.prefill_limits.end(start, len(tokens))
            [output] = target.run([Segment(target, state, "prefill", int32(*tokens[start:end]), start, None)])
            state.commit_prefill(output, end)
            assert output.aux_hidden is not None
            if end > first:
                aux_hidden.append(output.aux_hidden[max(first - start, 0) :])
            mx.eval(state.arrays, aux_hidden)
            start = end
        kept = np.array(tokens[first:], dtype=np.int32)
        return Sample.write(path, kept, len(example.prompt) - first, mx.concatenate(aux_hidden))


def release_memory() -> None:
    """The target and the training never fit in memory together."""
    gc.collect()
    mx.clear_cache()


def sample_path(folder: Path, index: int) -> Path:
    return folder / f"sample-{index:06}.safetensors"


def collect(teacher: Teacher, examples: Sequence[Example], folder: Path) -> list[Sample]:
    """A sample of each example. Those that the folder already holds are not made again."""
    return [
        Sample.read(path := sample_path(folder, index)) or teacher.record(example, path)
        for index, example in enumerate(tqdm(examples, "Collecting replies", unit="prompt"))
    ]
