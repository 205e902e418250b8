"""The flags shared by every verb that loads a model."""

import argparse
import os
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias, get_args

from clover_serve.core import BackendName, ControlsName, EngineOptions, Mode, Precision
from clover_serve.util.disk import as_path

if TYPE_CHECKING:
    from clover_serve.store.resolve import ResolvedModel

Subparsers: TypeAlias = "argparse._SubParsersAction[argparse.ArgumentParser]"

DISK_CACHE_GB = 20


def add_engine_flags(parser: argparse.ArgumentParser) -> None:
    """Add the flags that `engine_options` reads, and `--model` and `--drafter` for the model store."""
    flags = parser.add_argument_group("model")
    flags.add_argument(
        "--model",
        metavar="NAME|FOLDER|REPO|FILE.gguf",
        help="a name such as `clover` or `demo`, a folder, a GGUF file, or a Hugging Face OWNER/REPO[:QUANT]; "
        "also -m or -hf",
    )
    add_spellings(flags, "model", "-m", "-hf", "--hf-repo")
    flags.add_argument(
        "--drafter",
        metavar="FOLDER|REPO|none",
        help="the draft model (default: the one that fits the model); also -md",
    )
    add_spellings(flags, "drafter", "-md", "--model-draft", "--draft-model", "-hfd", "--hf-repo-draft")
    flags.add_argument(
        "--mmproj",
        metavar="FILE.gguf|REPO",
        help="Qwen3.6's vision tower, for a model that does not hold its own",
    )
    flags.add_argument(
        "--chat-template-file",
        type=as_path,
        metavar="FILE",
        help="a Jinja chat template, in place of the model's own",
    )
    flags.add_argument(
        "--image-tokens",
        type=positive_int,
        metavar="TOKENS",
        help="scale larger images down to this many tokens of 32 x 32 pixels (default: 2048)",
    )
    flags.add_argument(
        "--context",
        type=_context,
        metavar="TOKENS",
        help="the limit on prompt plus reply, such as 128k (default: the model's own, or as much as fits); also -c",
    )
    add_spellings(flags, "context", "-c", "--ctx-size", "--ctx", "--max-context", type=_context)
    flags.add_argument(
        "--decode",
        type=_mode,
        choices=get_args(Mode),
        default=os.environ.get("NI_CLOVER_DECODE") or "auto",
        help="the mode for requests that name none (default: $NI_CLOVER_DECODE, or auto)",
    )
    flags.add_argument(
        "--controls",
        choices=get_args(ControlsName),
        help="how the model's default penalties and bonuses apply, for requests that do not say "
        "(default: agent for chat, checkpoint for raw completions)",
    )
    flags.add_argument(
        "--history-decay",
        action="store_true",
        help="decay the history in preview passes, as Clover's first release did",
    )
    add_kernel_flags(flags)
    flags.add_argument(
        "--dtype", choices=get_args(Precision), default="auto", help="the type to compute in (default: auto)"
    )
    flags.add_argument(
        "--kv-bits", type=int, choices=(8, 4), help="round keys and values to this width, to save memory"
    )
    flags.add_argument(
        "--memory-limit",
        type=gigabytes,
        metavar="GB",
        help="for weights, requests and caches together (default: all that the machine can give)",
    )
    flags.add_argument(
        "--disk-cache",
        type=_gigabytes_or_off,
        nargs="?",
        const=DISK_CACHE_GB * 10**9,
        metavar="GB|off",
        help=f"keep conversations on disk across restarts too ({DISK_CACHE_GB} GB if no size is given); "
        "`off` writes none, even while the server runs",
    )
    flags.add_argument(
        "--expert-cache",
        type=gigabytes,
        metavar="GB",
        help="hold only this much of the experts, and read the rest from disk (default: only if they do not fit)",
    )
    flags.add_argument("--no-wired-memory", action="store_true", help="let macOS page the weights out")


def add_kernel_flags(flags: argparse._ArgumentGroup) -> None:
    flags.add_argument(
        "--kernels", choices=get_args(BackendName), default="auto", help="the back end (default: auto)"
    )
    flags.add_argument(
        "--disable-kernel",
        action="append",
        default=[],
        metavar="NAME",
        help="run this operation on the reference back end; may be repeated",
    )


def add_spellings(
    flags: argparse._ArgumentGroup, dest: str, *names: str, type: Callable[[str], object] = str
) -> None:
    """Other servers' names for a flag, which model cards teach. The help leaves them out."""
    if names:
        flags.add_argument(*names, dest=dest, type=type, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def engine_flags(args: argparse.Namespace) -> list[str]:
    """The engine flags that the user set, written out again for a server. The model and the mode are left out."""
    parser = argparse.ArgumentParser()
    add_engine_flags(parser)
    sizes = [action.dest for action in parser._actions if action.type in (gigabytes, _gigabytes_or_off)]
    words = []
    for name, default in vars(parser.parse_args([])).items():
        flag, value = f"--{name.replace('_', '-')}", getattr(args, name)
        if name not in ("model", "decode") and value != default:
            values = (
                value if isinstance(value, list) else [value / 10**9 or "off" if name in sizes else value]
            )
            words += [flag if item is True else f"{flag}={item}" for item in values]
    return words


def child_flags(args: argparse.Namespace, found: "ResolvedModel") -> list[str]:
    """The flags of the server that `bench` or `eval` starts. A drafter given by name would displace an MTP head."""
    drafter = None if found.drafter_by_shape else found.drafter or "none"
    flags = engine_flags(argparse.Namespace(**vars(args) | {"drafter": drafter}))
    return [f"--model={found.model}", f"--decode={args.decode}", *flags]


def engine_options(
    args: argparse.Namespace, model: Path, drafter: Path | None, keep_mtp: bool = False
) -> EngineOptions:
    """The options that the flags ask for, given the folders that `--model` and `--drafter` resolved to."""
    from clover_serve.store.resolve import resolve_mmproj

    return EngineOptions(
        model=model,
        drafter=drafter,
        keep_mtp=keep_mtp,
        decode=args.decode,
        kernels=args.kernels,
        dtype=args.dtype,
        context=args.context or None,
        history_decay=args.history_decay,
        wire_memory=not args.no_wired_memory,
        kv_bits=args.kv_bits,
        memory_limit=args.memory_limit,
        disk_cache=args.disk_cache,
        expert_cache=args.expert_cache,
        mmproj=args.mmproj and resolve_mmproj(args.mmproj),
        image_tokens=args.image_tokens,
        controls=args.controls,
        chat_template=args.chat_template_file,
        disabled_kernels=tuple(args.disable_kernel),
    )


def positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def port_number(text: str) -> int:
    if not text.isdecimal() or int(text) > 65535:
        raise argparse.ArgumentTypeError(f"{text!r} is not a port from 0 to 65535")
    return int(text)


def gigabytes(text: str) -> int:
    """In bytes."""
    with suppress(ValueError, OverflowError):
        if (size := round(float(text.upper().removesuffix("B").removesuffix("G")) * 10**9)) > 0:
            return size
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of gigabytes above 0")


def _gigabytes_or_off(text: str) -> int:
    return 0 if text.lower() == "off" else gigabytes(text)


def _context(text: str) -> int:
    """`k` is 1,024 tokens. As in llama.cpp, 0 leaves the size to the server."""
    if not (parts := re.fullmatch(r"(\d+)(k?)", "0" if text == "max" else text.lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of tokens, like 32768 or 128k")
    return int(parts[1]) * (1024 if parts[2] else 1)


def _mode(text: str) -> str:
    # argparse checks `choices` only on the command line, and this default comes from the environment.
    if text not in get_args(Mode):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a mode; set --decode or NI_CLOVER_DECODE to one of {', '.join(get_args(Mode))}"
        )
    return text
