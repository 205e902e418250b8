"""Write a named model and its drafter at their true size, as 4-bit MLX packs are laid out, with random weights.

    python benchmarks/make_pack.py OUT --layers 8 --gguf OUT/model.gguf
    python benchmarks/make_pack.py OUT --model qwen3.5-4b
    clover-serve --model OUT/model --drafter OUT/drafter

A pass costs what the real model's does. The text is noise, and no draft is ever accepted.
"""

import argparse
import shutil
import sys
from pathlib import Path

from clover_serve.weights.catalogue import CATALOGUE
from random_pack import folders, plan, text


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("out", type=Path, help="gets the folder `model`, and `drafter` if the model has one")
    shaped = [name for name, row in CATALOGUE.items() if row.pack.shape]
    parser.add_argument("--model", choices=shaped, default="clover", help="default: %(default)s")
    parser.add_argument("--layers", type=int, help="default: all of the model's")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(
        "--tokenizer", type=Path, help="tokenizer.json[.gz] or its folder; default: a stand-in"
    )
    parser.add_argument("--template", type=Path, help="a chat template; default: minimal ChatML")
    parser.add_argument("--gguf", type=Path, help="also write the same weights here, as Q4_0 for llama.cpp")
    parser.add_argument(
        "--gguf-only", action="store_true", help="for a pack made earlier, with the same flags"
    )
    args = parser.parse_args()
    if args.gguf_only and not args.gguf:
        parser.error("--gguf-only needs --gguf")
    if args.layers is not None and args.layers < 4:
        parser.error("--layers must be at least 4, to include an attention layer")
    if args.seed < 0:
        parser.error("--seed must not be negative")
    for path in [args.gguf] if args.gguf_only else [args.out / "model", args.out / "drafter", args.gguf]:
        if path and path.exists():
            parser.error(f"{path} exists; remove it, or choose another place")
    return args


def make_pack(args: argparse.Namespace) -> None:
    tokenizer = text.read_tokenizer(args.tokenizer) if args.tokenizer else text.stand_in_tokenizer()
    template = args.template.read_text(encoding="utf-8") if args.template else text.CHATML
    config = plan.model_config(args.layers, args.model)
    drafter = plan.drafter_config(config, args.model)

    args.out.mkdir(parents=True, exist_ok=True)
    model_bytes = folders.stored_bytes(plan.model_parameters(config))
    needed = model_bytes if args.gguf else 0
    if not args.gguf_only:
        needed += model_bytes + folders.stored_bytes(plan.drafter_parameters(drafter) if drafter else ())
    if needed > shutil.disk_usage(args.out).free:
        raise ValueError(
            f"this needs {needed / 1e9:.1f} GB free in {args.out}; make room, or use fewer --layers"
        )

    if not args.gguf_only:
        text.write_text_files(args.out / "model", tokenizer, template)
        folders.write_model(args.out / "model", config, args.seed)
        if drafter:
            folders.write_drafter(args.out / "drafter", drafter, args.seed)
    if args.gguf:
        from random_pack.q4_0 import write_gguf  # only this needs the gguf package

        write_gguf(args.gguf, config, tokenizer, template, args.seed)


if __name__ == "__main__":
    try:
        make_pack(parse())
    except (OSError, ValueError) as error:
        sys.exit(f"make_pack: {error}")
