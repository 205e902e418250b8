"""The settings file. Each key becomes the flag of its name, so the two are checked alike and cannot drift apart."""

import argparse
import difflib
import json
import os
import re
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clover_serve.cli.options import DISK_CACHE_GB
from clover_serve.cli.other_servers import ADVICE
from clover_serve.cli.server_flags import setting_parser
from clover_serve.store.names import NAMED_MODELS
from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text
from clover_serve.util.home import settings_file

FORMAT = 1
MAX_BYTES = 2**20
_PATHS = ("model", "drafter", "mmproj", "chat_template_file", "embedding_model")
_TEXTS = (*_PATHS, "alias", "api_key", "host")  # TOML would respell a number, such as 3.10


def read_settings(name: str | None) -> dict[str, list[str]]:
    """The file's settings as flags, by the name of each one's value. With no `name`, the usual file may be absent."""
    path = settings_file() if name is None else Path(os.path.expanduser(name))  # noqa: PTH111
    if name is None and not os.path.exists(path):  # noqa: PTH110
        return {}
    try:
        with path.open("rb") as file:
            if len(data := file.read(MAX_BYTES + 1)) > MAX_BYTES:
                raise ValueError("it is over 1 MiB")
        text = as_text(data)
        values = tomllib.loads(text)
    except OSError as error:
        raise CloverError(f"Cannot read the settings in {path}: {error.strerror}.") from error
    except UnicodeError as error:
        raise CloverError(f"{path} is not in UTF-8; save it so.") from error
    except (ValueError, RecursionError) as error:
        example = 'Write one setting a line, with plain spaces and straight quotes, like model = "clover".'
        raise CloverError(f"{path} is not valid TOML: {error}. {example}") from error
    return _SettingsFile(path, text, setting_parser()).flags(values)


@dataclass(frozen=True)
class _SettingsFile:
    path: Path
    text: str
    parser: argparse.ArgumentParser

    def flags(self, values: dict[str, Any]) -> dict[str, list[str]]:
        if values.pop("format", FORMAT) != FORMAT:
            raise self._fault("format", f"this clover-serve reads format {FORMAT}; upgrade it")
        actions = {flag: action for action in self.parser._actions for flag in action.option_strings}
        settings: dict[str, list[str]] = {}
        for key, value in values.items():
            if not (action := actions.get(flag := f"--{key.replace('_', '-')}")):
                raise self._fault(key, self._unknown(key, value))
            if action.dest in settings:
                raise self._fault(key, f"{key} repeats a setting above; keep one")
            try:
                settings[action.dest] = self._words(flag, action, value)
                self.parser.parse_args(settings[action.dest])
            except (argparse.ArgumentError, ValueError) as error:
                raise self._fault(key, f"{key}: {getattr(error, 'message', error)}") from None
        return settings

    def _words(self, flag: str, action: argparse.Action, value: Any) -> list[str]:
        if action.dest == "disk_cache" and isinstance(value, bool):
            # A bare flag would take the user's next word as its size.
            value = DISK_CACHE_GB if value else "off"
        if isinstance(value, bool) and action.nargs in (0, "?"):
            return [flag] * value
        if action.nargs == 0:
            raise ValueError("give true or false, without quotes")
        if action.dest == "chat_template_kwargs" and isinstance(value, dict):
            value = json.dumps(value, default=str)
        if action.dest == "idle_unload" and value is False:
            value = "off"
        if action.dest in _TEXTS and not isinstance(value, str):
            raise ValueError("give text, in quotes")
        items = value if isinstance(value, list) and isinstance(action.default, list) else [value]
        if any(type(item) not in (str, int, float) for item in items):
            raise ValueError("give a number, or text in quotes")
        return [
            f"{flag}={self._located(str(item)) if action.dest in (*_PATHS, 'offer') else item}"
            for item in items
        ]

    def _located(self, value: str) -> str:
        """A relative path starts from the file's folder."""
        beside = self.path.absolute().parent / value
        is_path = value not in (*NAMED_MODELS, "none", "") and os.path.exists(beside)  # noqa: PTH110
        return str(beside) if is_path else value

    def _unknown(self, key: str, value: Any) -> str:
        spelled = key.lower().replace("_", "-").strip("- ")
        if advice := ADVICE.get(f"--{spelled}") or ADVICE.get(f"-{spelled}"):
            return f"{key} is another server's setting: {advice}"
        shown = [action for action in self.parser._actions if action.help != argparse.SUPPRESS]
        names = [action.option_strings[0].removeprefix("--") for action in shown]
        close = difflib.get_close_matches(spelled, names, 1, 0.8 if isinstance(value, dict) else 0)
        if not close:
            return f"[{key}] starts a section, and the settings have none; remove that line"
        return f"{key} is not a setting; the nearest is {close[0]}"

    def _fault(self, key: str, message: str) -> CloverError:
        start = re.compile(rf"""\s*\[*\s*["']?{re.escape(key)}["']?\s*[=.\]]""")
        lines = (f", line {n}" for n, line in enumerate(self.text.split("\n"), 1) if start.match(line))
        return CloverError(f"{self.path}{next(lines, '')}: {message}.")
