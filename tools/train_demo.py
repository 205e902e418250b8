"""Train the demo model and its drafter from random weights, on text that this script generates.

    pip install torch
    python -m tools.train_demo

Stopped, it carries on from its last checkpoint of the model.
"""

import argparse
import tempfile
import time
from pathlib import Path

import torch

from clover_serve.store.names import DEMO
from tools.demo import drafter, fitting, pack
from tools.demo.vocabulary import build_vocabulary


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument(
        "--out", type=Path, default=DEMO, help="gets model/ and drafter/ (default: the package's)"
    )
    parser.add_argument(
        "--work", type=Path, default=Path("build/demo"), help="for checkpoints (default: build/demo)"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--prompts", type=int, default=5000, help="whose replies the drafter learns from")
    args = parser.parse_args()

    started = time.monotonic()
    torch.set_num_threads(1)
    args.work.mkdir(parents=True, exist_ok=True)
    vocabulary = build_vocabulary()
    model = fitting.fit(vocabulary, args.seed, args.work / f"model-{args.seed}.pt")
    with tempfile.TemporaryDirectory() as scratch:
        print(
            f"PyTorch and the product agree to {pack.check(model, vocabulary, Path(scratch)):.1g} in their logits."
        )
    pack.write(model, vocabulary, args.out / "model")
    drafter.fit_drafter(args.out / "model", args.out / "drafter", drafter.MIX, args.prompts, 1.1, args.seed)
    minutes, cpu_minutes = (time.monotonic() - started) / 60, time.process_time() / 60
    print(f"Wrote {args.out} in {minutes:.1f} minutes ({cpu_minutes:.1f} of CPU).")


if __name__ == "__main__":
    main()
