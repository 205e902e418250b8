"""Log-probabilities of given texts under a local model, which the server has no route for."""

import logging
import pickle
import subprocess
import sys
from collections.abc import Sequence

import mlx.core as mx
from tqdm import tqdm

from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions
from clover_serve.engine import startup
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.model.target import Target
from clover_serve.util.errors import CloverError
from clover_serve.weights.checkpoint import Checkpoint

CHUNK_ROWS = 128  # each row has logits, which take a megabyte in Clover
STEP_ROWS = 8
STEPPED_ROWS = 128


def score_in_subprocess(options: EngineOptions, texts: Sequence[str]) -> tuple[list[list[float]], int]:
    """Each text's log-probabilities, and the context. The process ends, so all its memory is free for a server."""
    command = [sys.executable, "-P", "-m", __name__]
    done = subprocess.run(command, input=pickle.dumps((options, texts)), stdout=subprocess.PIPE)
    if done.returncode:
        raise CloverError(f"Scoring stopped (status {done.returncode}); see above.")
    result: tuple[list[list[float]], int] | str = pickle.loads(done.stdout)
    if isinstance(result, str):
        raise CloverError(result)
    return result


def token_logprobs(target: Target, tokens: Sequence[int]) -> list[float]:
    """Those of the tokens after the first. The last rows run as verifies, so that decoding's kernels count too."""
    rows = len(tokens) - 1
    stepped_from = rows - min(STEPPED_ROWS, rows // 2)
    starts = [*range(0, stepped_from, CHUNK_ROWS), *range(stepped_from, rows, STEP_ROWS)]
    state, logprobs = target.new_state(len(tokens)), []
    for start, end in zip(starts, [*starts[1:], rows], strict=True):
        stepped = start >= stepped_from
        segment = Segment(target, state, "decode" if stepped else "prefill", int32(*tokens[start:end]), start)
        [output] = target.run([segment])
        if stepped:
            state.commit_decode(output, int32(end - start))
        else:
            state.commit_prefill(output, end)
        logits = output.logits.astype(mx.float32)
        chosen = logits[mx.arange(end - start), int32(*tokens[start + 1 : end + 1])]
        logprobs.append(chosen - target.kernels.logsumexp(logits))
        mx.eval(logprobs[-1], state.arrays)
    return [float(value) for value in mx.concatenate(logprobs)]


def _score(options: EngineOptions, texts: Sequence[str]) -> tuple[list[list[float]], int]:
    tokenizer = Tokenizer.load(options.model)
    decoders, plan = startup.load(Checkpoint.open(options, startup.start_kernels(options)), options)
    startup.warm_up(decoders)  # so that the kernels are those that would serve
    window, scored = max(plan.context, 2), []
    for tokens in tqdm([tokenizer.encode(text) for text in texts], "perplexity", unit="text", leave=False):
        windows = [tokens[start : start + window] for start in range(0, len(tokens) - 1, window - 1)]
        scored.append([value for each in windows for value in token_logprobs(decoders.target, each)])
    return scored, plan.context


if __name__ == "__main__":
    logging.basicConfig(format="%(message)s")
    try:
        pickle.dump(_score(*pickle.load(sys.stdin.buffer)), sys.stdout.buffer)
    except CloverError as error:
        pickle.dump(str(error), sys.stdout.buffer)
    except KeyboardInterrupt:
        sys.exit(1)
