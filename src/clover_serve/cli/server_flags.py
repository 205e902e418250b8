"""The flags of `serve` and `start`, which are also the keys of the settings file."""

import argparse
import hashlib
import math
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from pathlib import Path
from typing import Any

from clover_serve.chat.thinking import EFFORTS
from clover_serve.cli.options import add_engine_flags, add_spellings, port_number
from clover_serve.core import SamplingParams
from clover_serve.util.disk import as_path
from clover_serve.util.durations import parse_duration
from clover_serve.util.json_fields import shallow_json

SAMPLING_DEFAULTS = (
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "top_n_sigma",
    "repeat_last_n",
    "presence_penalty",
    "frequency_penalty",
    "repetition_penalty",
    "seed",
    "max_tokens",
    "draft_width",
)


def add_serving_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model_word", nargs="?", metavar="MODEL", help="the same as --model")
    add_config_flag(parser)
    add_setting_flags(parser)


def add_setting_flags(parser: argparse.ArgumentParser) -> None:
    add_engine_flags(parser)
    parser.add_argument_group("embeddings").add_argument(
        "--embedding-model",
        metavar="REPO|FOLDER",
        help="also serve this sentence-transformers model, such as sentence-transformers/all-MiniLM-L6-v2",
    )
    _add_network_flags(parser.add_argument_group("network"))
    _add_lifetime_flags(parser.add_argument_group("lifetime"))
    _add_default_flags(parser.add_argument_group("defaults for requests that leave these fields out"))


def setting_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_setting_flags(parser)
    return parser


def settings_of(args: argparse.Namespace) -> dict[str, str]:
    """A server's settings as text, to tell whether another command asks for the same."""
    settings = {name: repr(getattr(args, name)) for name in vars(setting_parser().parse_args([]))}
    return settings | {"api_key": hashlib.sha256((args.api_key or "").encode()).hexdigest()}


def add_config_flag(flags: argparse._ActionsContainer) -> None:
    flags.add_argument(
        "--config",
        metavar="FILE",
        help="settings in TOML, under these flags' names (default: ~/.config/clover-serve/config.toml)",
    )


def add_key_flag(flags: argparse._ArgumentGroup, meaning: str) -> None:
    flags.add_argument(
        "--api-key",
        type=_key,
        default=os.environ.get("CLOVER_API_KEY"),
        metavar="KEY",
        help=f"{meaning} (default: $CLOVER_API_KEY)",
    )


def _add_network_flags(flags: argparse._ArgumentGroup) -> None:
    flags.add_argument("--host", default="127.0.0.1", help="the address to listen on (default: 127.0.0.1)")
    flags.add_argument("--port", type=port_number, default=8080, help="0 picks a free port (default: 8080)")
    flags.add_argument("--alias", type=_name, metavar="NAME", help="what the API calls the model")
    add_spellings(flags, "alias", "-a", "--served-model-name", type=_name)
    add_key_flag(flags, "require this key of every client")
    flags.add_argument(
        "--allow-unauthenticated",
        action="store_true",
        help="listen beyond loopback without a key, for anyone who can reach the port",
    )
    flags.add_argument(
        "--allow-host",
        type=_host_name,
        action="append",
        default=[],
        metavar="NAME",
        help="also answer to this host name, such as a proxy's; may be repeated",
    )
    flags.add_argument(
        "--allow-origin",
        type=_origin,
        action="append",
        default=[],
        metavar="ORIGIN",
        help="let a site's pages or a desktop app call the server, such as http://localhost:3000 or tauri://; "
        "may be repeated",
    )


def _add_lifetime_flags(flags: argparse._ArgumentGroup) -> None:
    flags.add_argument(
        "--idle-unload",
        type=_duration,
        metavar="TIME",
        help="give the memory back after this long without a request, such as 90s, 10m or off "
        "(default: 10m for `start`, and otherwise off)",
    )
    flags.add_argument(
        "--switch-models", action="store_true", help="swap to any stored model that a request names"
    )
    flags.add_argument(
        "--offer",
        type=_model_path,
        action="append",
        default=[],
        metavar="FOLDER|FILE.gguf",
        help="also swap to this model of your own, under its folder's or file's name; may be repeated, "
        "and implies --switch-models",
    )


def _add_default_flags(flags: argparse._ArgumentGroup) -> None:
    options = {option.name: option for option in fields(SamplingParams)}
    spellings = {"temperature": ["--temp"], "repetition_penalty": ["--repeat-penalty"]}
    for name in SAMPLING_DEFAULTS:
        about = options[name].metadata.get("about", "The limit on a reply.")
        number = _number(int if options[name].type == int | None else float, *options[name].metadata["range"])
        flags.add_argument(f"--{name.replace('_', '-')}", type=number, metavar="N", help=about)
        add_spellings(flags, name, *spellings.get(name, ()), type=number)
    flags.add_argument(
        "--reasoning-effort", choices=EFFORTS, help="`none` switches thinking off; low levels limit it."
    )
    flags.add_argument(
        "--thinking-budget", type=_number(int, 0, math.inf), metavar="N", help="The most tokens of reasoning."
    )
    flags.add_argument(
        "--chat-template-kwargs", type=_json_object, metavar="JSON", help="Variables for the chat template."
    )


def _number(kind: Callable[[str], float], least: float, most: float) -> Callable[[str], float]:
    def number(text: str) -> float:
        with suppress(ValueError):
            if least <= (value := kind(text)) <= most:
                return value
        bounds = f" from {least:g}" * (least > -math.inf) + f" to {most:g}" * (most < math.inf)
        raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number{bounds}")

    return number


def _duration(text: str) -> float:
    """In seconds. As in other servers, 0 and -1 switch it off."""
    with suppress(ValueError):
        seconds = 0 if text.lower() in ("off", "never") else parse_duration(text)
        if seconds >= 0 or seconds == -1:
            return seconds if seconds > 0 else math.inf
    raise argparse.ArgumentTypeError(f"{text!r} is not a time; give one like 90, 90s, 10m or 2h, or off")


def _model_path(text: str) -> Path:
    if not os.path.exists(path := as_path(text).absolute()):  # noqa: PTH110 (Path's raises on a long name)
        raise argparse.ArgumentTypeError(f"there is no folder or file {text!r}")
    return Path(os.path.normpath(path))


def _json_object(text: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(value := shallow_json(text), dict):
            return value
    raise argparse.ArgumentTypeError(
        f"""{text!r} is not a JSON object like '{{"preserve_thinking": true}}'"""
    )


def _name(text: str) -> str:
    if not (text.strip() and text.isprintable()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a name")
    return text


def _key(text: str) -> str:
    if not re.fullmatch("[!-~]*", text):  # clients drop or mangle anything else in a header
        raise argparse.ArgumentTypeError(
            "the key, here or in CLOVER_API_KEY, may hold only ASCII letters, digits and punctuation"
        )
    return text


def _host_name(text: str) -> str:
    if not re.fullmatch("[A-Za-z0-9_.-]+", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a host name; give one like mac.example, with no port"
        )
    return text


def _origin(text: str) -> str:
    """As a browser would spell it. An app's scheme alone, as `tauri://`, stands for every origin in it."""
    if app := re.fullmatch(r"(?!https?:)([a-z][a-z0-9+.-]*://)\*?", text.lower()):
        return app[1]
    origin = text.lower().removesuffix("/")
    if not re.fullmatch(r"[a-z][a-z0-9+.-]*://([a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?", origin):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not an origin; give one like http://localhost:3000, with no path or wildcard, "
            "or an app's scheme, like tauri://"
        )
    return origin.removesuffix({"http": ":80", "https": ":443"}.get(origin.partition(":")[0], ""))
