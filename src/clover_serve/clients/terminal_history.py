"""A conversation of the terminal chat, and the private file that keeps it once it is saved."""

import json
import re
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import data_home
from clover_serve.util.http import Json
from clover_serve.util.json_fields import parse_json

FORMAT = 1


def saved_names() -> list[str]:
    """The latest first."""
    paths = sorted(_folder().glob("*.json"), key=lambda path: -path.stat().st_mtime)
    return [path.stem for path in paths]


@dataclass
class ChatHistory:
    """The system prompt and the turns. It is written to disk only once it has a name."""

    system: str = ""
    turns: list[Json] = field(default_factory=list)
    left_out: int = 0  # the first turns, which the model is no longer shown
    name: str | None = None
    _written: bytes | None = None  # what its file held when this process last read or wrote it

    @classmethod
    def load(cls, name: str | None) -> "ChatHistory":
        """The conversation of that name, or else the latest."""
        if not (names := saved_names()):
            raise CloverError("No conversation has been saved; /save keeps one.")
        if (name := name or names[0]) not in names:
            raise CloverError(f"No conversation is called {name!r}. The latest are {', '.join(names[:20])}.")
        path = _path(name)
        try:
            match parse_json(data := path.read_bytes()):
                case {"format": int(version)} if version > FORMAT:
                    raise CloverError(f"A newer clover-serve wrote {path}. Use that version.")
                case {"system": str(system), "turns": list(turns), "left_out": int(left_out)}:
                    if all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns):
                        return cls(system, turns, left_out, name, data)
            raise ValueError("it is not a saved conversation")
        except (OSError, ValueError) as error:
            raise CloverError(f"Cannot read {path}: {error}.") from error

    @property
    def shown(self) -> list[Json]:
        """The turns that the model still sees."""
        return self.turns[self.left_out :]

    def prompt(self, *turns: Json) -> list[Json]:
        """The messages of a request with these turns."""
        return [*([{"role": "system", "content": self.system}] if self.system else []), *turns]

    def save(self, name: str) -> None:
        """Another conversation's file is never replaced, nor what another terminal added: the name gets a number."""
        if not re.fullmatch(r"\w[\w.-]{0,59}", name):
            raise CloverError("A name has up to 60 letters, digits, dots and dashes.")
        values = {"format": FORMAT, "system": self.system, "turns": self.turns, "left_out": self.left_out}
        data = json.dumps(values, indent=1).encode()
        try:
            _folder().mkdir(0o700, parents=True, exist_ok=True)
            paths = (_path(name if number == 1 else f"{name[:55]}-{number}") for number in count(1))
            path = next(path for path in paths if not path.exists() or path.read_bytes() == self._written)
            with atomic_write(path, 0o600) as file:
                file.write(data)
        except OSError as error:
            raise CloverError(f"Cannot save the conversation in {_folder()} ({error.strerror}).") from error
        self.name, self._written = path.stem, data


def _folder() -> Path:
    return data_home() / "chats"


def _path(name: str) -> Path:
    return _folder() / f"{name}.json"
