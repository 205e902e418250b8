"""What `--kv-bits` saves and costs: bytes, logit error, Metal launches, and the time of attention.

    python -m benchmarks.kv_bits error [MODEL ...]
    python -m benchmarks.kv_bits launches
    python -m benchmarks.kv_bits time --context 32768

`error` runs in float32, so that nothing else is rounded, over text that the unrounded model sampled. Without a
folder it takes eight layers of Clover's widths, with random weights, few experts and a short vocabulary.
"""

import argparse
from pathlib import Path

import mlx.core as mx

from benchmarks import metal_graph
from clover_serve.core import EngineOptions
from clover_serve.engine import startup
from clover_serve.kernels import Kernels
from clover_serve.kernels.check import Call
from clover_serve.model.config import TargetConfig
from clover_serve.model.kv_cache import whole_tiles
from clover_serve.model.segment import Segment
from clover_serve.model.state import int32
from clover_serve.model.target import Target
from clover_serve.util.json_fields import JsonFields
from clover_serve.weights.checkpoint import Checkpoint
from clover_serve.weights.shapes import CLOVER
from clover_serve.weights.synthetic import RandomTensors
from clover_serve.weights.target import build_target

WIDTHS = (None, 8, 4)
FEW_LAYERS = {
    "num_hidden_layers": 8,
    "num_experts": 16,
    "vocab_size": 8192,
    "mask_token_id": 1,
    "eos_token_id": 0,
}


def start_kernels() -> Kernels:
    return startup.start_kernels(EngineOptions(Path(), dtype="float32"))


def load(model: Path | None) -> Target:
    if model:
        checkpoint = Checkpoint.open(EngineOptions(model, dtype="float32"), start_kernels())
        checkpoint.read()
        return checkpoint.target
    config, tensors = TargetConfig.read(JsonFields(CLOVER | FEW_LAYERS, "Clover")), RandomTensors()
    target = build_target(config, tensors, start_kernels(), history_decay=False)
    tensors.read("Making the model")
    target.dtype = mx.float32
    return target


def sampled_text(target: Target, count: int) -> tuple[list[int], mx.array]:
    """The tokens, and the logits that follow each."""
    state, tokens, logits = target.new_state(count), [2], []
    for position in range(count):
        [output] = target.run([Segment(target, state, "decode", int32(tokens[-1]), position)])
        state.commit_decode(output, int32(1))
        logits.append(output.logits)
        tokens.append(int(mx.random.categorical(output.logits, key=mx.random.key(position))))
    return tokens[:-1], mx.concatenate(logits)


def report_error(model: Path | None, count: int) -> None:
    target = load(model)
    tokens, truth = sampled_text(target, count)
    print(f"{model or 'True widths'}: {count} positions; the logits' own RMS is {rms(truth):.3f}.")
    for target.kv_bits in WIDTHS[1:]:
        [output] = target.run([Segment(target, target.new_state(count), "prefill", int32(*tokens), 0)])
        same = float((output.logits.argmax(-1) == truth.argmax(-1)).mean())
        print(
            f"  {target.kv_bits} bits: RMS error {rms(output.logits - truth):.5f}, same top token at {same:.1%}"
        )


def rms(x: mx.array) -> float:
    return float(mx.sqrt(mx.mean(x * x)))


def report_launches() -> None:
    target = metal_graph.true_shape().target
    print("bits  bytes a token  verify of 1, 5 and 8 rows  preview of 8 and 32")
    for target.kv_bits in WIDTHS:
        size = sum(cache.row_bytes for cache in target.new_state(256).caches)
        verifies = [metal_graph.verify_launches(rows).total() for rows in (1, 5, 8)]
        previews = [metal_graph.preview_launches(rows).total() for rows in (8, 32)]
        print(f"{target.kv_bits or 16:4}  {size:13}  {verifies!s:25}  {previews}")


def report_time(context: int) -> None:
    kernels = start_kernels()
    print(f"One layer's attention over {context} tokens on the {kernels.backend.name} kernels, in ms")
    for rows in (1, 5, 8):
        for bits in WIDTHS:
            queries = mx.random.normal((16, rows, 256), mx.bfloat16)
            fresh, block = (mx.random.normal((1, 2, 2, n, 256), mx.bfloat16) for n in (rows, 256))
            if bits:
                fresh = kernels.pack_heads(queries, fresh, bits)[1]
                block = kernels.pack_heads(block[0, 0], block, bits)[1]
            cache = mx.concatenate([block] * (whole_tiles(context) // 256), axis=3)
            call = Call("attend", (queries, fresh, cache, int32(context), None, 0, True, None))
            print(f"{rows} rows, {bits or 16:2} bits: {call.seconds(kernels.attend, repeats=10) * 1e3:8.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("error", "launches", "time"))
    parser.add_argument("models", nargs="*", type=Path)
    parser.add_argument("--context", type=int, default=512, help="tokens; default: %(default)s")
    args = parser.parse_args()
    if args.what == "error":
        for model in args.models or [None]:
            report_error(model, args.context)
    elif args.what == "launches":
        report_launches()
    else:
        report_time(args.context)


if __name__ == "__main__":
    main()
