"""Finds a model's chat template, in any of the forms that transformers takes."""

import os
from dataclasses import dataclass
from pathlib import Path

from clover_serve.util.errors import CloverError
from clover_serve.util.files import as_text
from clover_serve.util.json_fields import JsonFields, read_small

PLACES = ("chat_template.jinja", "tokenizer_config.json", "chat_template.json")
TOOL_USE_FILE = "additional_chat_templates/tool_use.jinja"


@dataclass(frozen=True)
class TemplateSource:
    """A template's Jinja source. A model may have a second one, for requests with tools."""

    path: Path
    default: str
    tool_use: str | None = None

    @classmethod
    def find(cls, folder: Path) -> "TemplateSource | None":
        for path in (folder / name for name in PLACES):
            if path.exists() and (named := _named_templates(path)):
                if (folder / TOOL_USE_FILE).exists():
                    named["tool_use"] = _text_of(folder / TOOL_USE_FILE)
                return cls._chosen_from(named, path)
        return None

    @classmethod
    def read(cls, path: Path) -> "TemplateSource":
        """A file of Jinja, or JSON settings with a `chat_template`."""
        if not os.path.exists(path):  # noqa: PTH110 (Path's raises on a name that is too long)
            raise CloverError(
                f"There is no file {path}. Give --chat-template-file the path of a Jinja template."
            )
        return cls._chosen_from(_named_templates(path), path)

    @classmethod
    def _chosen_from(cls, named: dict[str, object], path: Path) -> "TemplateSource":
        default, tool_use = named.get("default", named.get("tool_use")), named.get("tool_use")
        if default is None:
            raise unusable(path, "there is none named `default`" if named else "there is none")
        if not (isinstance(default, str) and default.strip() and isinstance(tool_use, str | None)):
            raise unusable(path, "it is empty, or is not text")
        return cls(path, default, tool_use)


def unusable(path: Path, cause: object) -> CloverError:
    return CloverError(
        f"The chat template in {path} cannot be used ({cause}). Mend it, or give another with --chat-template-file."
    )


def _named_templates(path: Path) -> dict[str, object]:
    if path.suffix.lower() != ".json":
        return {"default": _text_of(path)}
    fields = JsonFields.read(path)
    match template := fields.get("chat_template", {}):
        case list():
            return {
                str(entry.get("name")): entry.get("template") for entry in fields.sections("chat_template")
            }
        case dict():
            return template
        case _:
            return {"default": template}


def _text_of(path: Path) -> str:
    try:
        return as_text(read_small(path))
    except ValueError as error:
        raise unusable(path, error) from None
