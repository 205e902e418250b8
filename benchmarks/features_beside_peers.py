"""Time images, `import` and `convert` beside a peer, through the interface that users call, at two sizes.

    python -m benchmarks.features_beside_peers images OUT --llama-cpp FOLDER   # a new image, beside llama-server
    python -m benchmarks.features_beside_peers import GGUF --llama-cpp FOLDER  # beside llama-quantize, which copies it
    python -m benchmarks.features_beside_peers convert                         # beside mlx-lm's

OUT is from `make_pack.py --gguf`. The two commands are timed in CPU seconds, so that the disk does not count.
"""

import argparse
import base64
import io
import json
import resource
import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import httpx2
import numpy as np
import PIL.Image

from benchmarks.agent_race import running
from benchmarks.convert_cost import write_checkpoint
from benchmarks.random_pack import plan, text
from benchmarks.random_pack.mmproj import write_mmproj
from benchmarks.rounds import compare, timed
from clover_serve.kernels.cpu import thread_count
from clover_serve.util.machine import chip

OURS = (sys.executable, "-m", "clover_serve")
IMAGE_SIZES = ((320, 256), (800, 608))
CONVERTED = ("qwen3.5-0.8b", 4), ("qwen3.5-4b", 4)


def new_image(http: httpx2.Client, width: int, height: int) -> float:
    """The time to the first token."""
    pixels, file = (
        np.random.default_rng().integers(256, size=(height, width, 3), dtype=np.uint8),
        io.BytesIO(),
    )
    PIL.Image.fromarray(pixels).save(file, "JPEG")
    url = f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is this?"}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": 1, "logit_bias": {"1000": 100}}
    return timed(lambda: http.post("/v1/chat/completions", json=body).raise_for_status())


def images(args: argparse.Namespace, folder: Path) -> None:
    [pack], tower = args.paths, folder / "mmproj.gguf"
    write_mmproj(tower, json.loads((pack / "model" / "config.json").read_text())["hidden_size"])
    with (
        running(f"{' '.join(OURS)} {pack}/model --drafter none --mmproj {tower}") as ours,
        running(
            f"{args.llama_cpp}/llama-server -m {pack}/model.gguf --mmproj {tower} -t {thread_count()}"
        ) as peer,
    ):
        for size in IMAGE_SIZES:
            cases = {
                "clover-serve": partial(new_image, ours, *size),
                "llama.cpp": partial(new_image, peer, *size),
            }
            compare("{} x {}".format(*size), cases, args.rounds, warm_ups=size == IMAGE_SIZES[0])


def cpu_seconds(*command: object) -> float:
    """Its word OUT stands for a new path."""
    before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    with tempfile.TemporaryDirectory() as folder:
        words = [f"{folder}/out" if word == "OUT" else str(word) for word in command]
        if (ended := subprocess.run(words, capture_output=True, text=True, errors="replace")).returncode:
            sys.exit(f"{' '.join(words)} failed:\n{ended.stderr[-2000:]}")
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before


def imports(args: argparse.Namespace, folder: Path) -> None:
    for file in args.paths:
        cases = {
            "import": partial(cpu_seconds, *OURS, "import", file, "--out", "OUT"),
            "llama-quantize COPY": partial(
                cpu_seconds, args.llama_cpp / "llama-quantize", file, "OUT", "COPY"
            ),
        }
        compare(f"{file.stat().st_size / 1e9:.1f} GB", cases, args.rounds, warm_ups=0)


def conversions(args: argparse.Namespace, folder: Path) -> None:
    for name, layers in CONVERTED:
        write_checkpoint(source := folder / name, plan.model_config(layers, name), {})
        text.write_text_files(source, text.stand_in_tokenizer(), text.CHATML)
        mlx_lm = sys.executable, "-m", "mlx_lm", "convert", "-q", "--hf-path", source, "--mlx-path", "OUT"
        cases = {
            "convert": partial(cpu_seconds, *OURS, "convert", source, "OUT"),
            "mlx_lm convert": partial(cpu_seconds, *mlx_lm),
        }
        compare(f"{layers} layers of {name}", cases, args.rounds, warm_ups=0)


def main() -> None:
    benchmarks = {"images": images, "import": imports, "convert": conversions}
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=benchmarks)
    parser.add_argument("paths", type=Path, nargs="*")
    parser.add_argument(
        "--llama-cpp", type=Path, metavar="FOLDER", help="holds llama-server and llama-quantize"
    )
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    if args.what != "convert" and not (args.paths and args.llama_cpp):
        parser.error(f"{args.what} needs a path and --llama-cpp")
    print(f"{chip()}, {thread_count()} threads, {args.rounds} rounds")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks[args.what](args, Path(folder))


if __name__ == "__main__":
    main()
