"""Training samples: a prompt, the target's reply and its aux hidden states, in a file each."""

from dataclasses import dataclass
from pathlib import Path

import mlx.core as mx
import numpy as np
import numpy.typing as npt
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from clover_serve.model.draft.dflash_config import DFlash2Config
from clover_serve.util.files import atomic_write

FORMAT = "1"
AUX_BYTES = 2  # bfloat16, which NumPy holds as its bits

Ints = npt.NDArray[np.int32]


def oldest_seen(config: DFlash2Config, anchor: int) -> int:
    """The first position in the window of a block whose anchor is at `anchor`."""
    return max(anchor - config.window + 1, 0)


def sample_bytes(config: DFlash2Config, hidden: int, prompt: int, reply: int) -> int:
    return (prompt - oldest_seen(config, prompt) + reply) * (len(config.aux_layers) * hidden * AUX_BYTES + 4)


@dataclass(frozen=True, eq=False)
class Sample:
    """One training sample. Its tokens are in memory, and its aux hidden states stay on disk."""

    path: Path
    tokens: Ints  # as much of the prompt as the drafter can see, then the reply
    reply_start: int

    @property
    def reply(self) -> Ints:
        return self.tokens[self.reply_start :]

    @property
    def anchors(self) -> range:
        """The reply's positions that have a token after them to draft."""
        return range(self.reply_start, self.tokens.size - 1)

    def aux_hidden(self, start: int, end: int) -> mx.array:
        with safe_open(self.path, framework="numpy") as file:
            return mx.array(file.get_slice("taps")[start:end]).view(mx.bfloat16)

    @classmethod
    def write(cls, path: Path, tokens: Ints, reply_start: int, aux_hidden: mx.array) -> "Sample":
        arrays = {"tokens": tokens, "taps": np.array(aux_hidden.astype(mx.bfloat16).view(mx.uint16))}
        with atomic_write(path) as file:
            file.write(save(arrays, {"format": FORMAT, "reply_start": str(reply_start)}))
        return cls(path, tokens, reply_start)

    @classmethod
    def read(cls, path: Path) -> "Sample | None":
        """None if it is absent, damaged or of another format: it can always be made again."""
        try:
            with safe_open(path, framework="numpy") as file:
                metadata = file.metadata() or {}
                if metadata.get("format") == FORMAT:
                    return cls(path, file.get_tensor("tokens"), int(metadata["reply_start"]))
        except (OSError, SafetensorError, KeyError, ValueError):
            pass
        return None
