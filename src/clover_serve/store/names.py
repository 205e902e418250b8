"""What the words after `--model` and `--drafter` mean, and which of a repository's files they ask for."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from clover_serve.util.disk import LICENCE_FILE
from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import CATALOGUE, NamedModel, Published
from clover_serve.weights.index import ADAPTER_CONFIG, adapter_alone

Role = Literal["model", "drafter"]

DEMO = Path(__file__).parent.parent / "demo"
NAMED_MODELS = CATALOGUE | {
    "demo": NamedModel(Published(str(DEMO / "model")), Published(str(DEMO / "drafter")))
}

HUB_PREFIX = re.compile(r"^(https?://)?(hf|huggingface)\.co/", re.IGNORECASE)
REFERENCE = re.compile(r"(?P<repo>\w[\w.-]*/[\w.-]+)(:(?P<quant>[\w./+-]+))?(@(?P<revision>[^\s:]+))?")
DATA_FILE = re.compile(
    rf"[\w.-]+\.(json|jinja|safetensors)|additional_chat_templates/\w+\.jinja"
    rf"|merges\.txt|SHA256SUMS|{LICENCE_FILE.pattern}"
)
"""Data only: a model's code is never fetched. The config and the index may name more, in subfolders."""

GGUF_FILE = re.compile(
    r"(?P<stem>(\w[\w.+-]*/)*\w[\w.+-]*?)(-\d{5}-of-(?P<parts>\d{5}))?\.gguf", re.IGNORECASE
)
MMPROJ = "mmproj"
MMPROJ_TYPES = ("BF16", "F16", "F32")  # in order of preference
IMATRIX_FILE = re.compile(r"(^|/)imatrix", re.IGNORECASE)
DRAFTER_FILE = re.compile(r"dflash|draft|(^|/)mtp-", re.IGNORECASE)


@dataclass(frozen=True)
class Reference:
    """A model on the Hugging Face Hub, written `OWNER/REPO[:QUANT][@REVISION]`."""

    repo: str
    quant: str | None
    revision: str

    @classmethod
    def parse(cls, text: str) -> "Reference | None":
        match = REFERENCE.fullmatch(text)
        return cls(match["repo"], match["quant"], match["revision"] or "main") if match else None

    def choose(self, names: Sequence[str], role: Role) -> list[str]:
        """The files to fetch, out of the repository's."""
        if not self.quant and "config.json" in names and any(name.endswith(".safetensors") for name in names):
            return [name for name in names if DATA_FILE.fullmatch(name)]
        return self._gguf(names, role) + [name for name in names if name == "SHA256SUMS"]

    def _gguf(self, names: Sequence[str], role: Role) -> list[str]:
        networks: dict[str, list[re.Match[str]]] = {}
        tower = is_mmproj(self.quant or "")
        for name in sorted(names):
            if (
                (match := GGUF_FILE.fullmatch(name))
                and is_mmproj(name) == tower
                and not IMATRIX_FILE.search(name)
            ):
                networks.setdefault(match["stem"], []).append(match)
        if not networks and ADAPTER_CONFIG in names:
            raise adapter_alone(self.repo)
        if not networks:
            kind = MMPROJ if tower else f"GGUF {role}" if self.quant else f"safetensors or GGUF {role}"
            raise CloverError(f"{self.repo} holds no {kind}. Check the name.")
        stems = self._matching_towers(networks) if tower else _matching(self.quant, networks)
        stems = [stem for stem in stems if bool(DRAFTER_FILE.search(stem)) == (role == "drafter")] or stems
        if len(stems) != 1:
            found = f"{'several GGUF files' if stems else 'no GGUF file'}{f' for {self.quant}' if self.quant else ''}"
            raise CloverError(
                f"{self.repo} has {found}. Give {self.repo}:QUANT, with the type or the whole name of one of: "
                f"{', '.join((stems or list(networks))[:40])}."
            )
        parts = networks[stems[0]]
        parts = [
            part for part in parts if not part["parts"]
        ] or parts  # some offer a file both whole and split
        if len(parts) != int(parts[0]["parts"] or 1):
            raise CloverError(f"{self.repo} lacks some parts of {stems[0]}. Choose another of its files.")
        return [part[0] for part in parts]

    def _matching_towers(self, stems: Collection[str]) -> list[str]:
        """They are asked for as `mmproj`, as `mmproj-TYPE`, or by name."""
        if (quant := str(self.quant)).lower() != MMPROJ:
            return _matching(quant, stems) or _matching(quant.partition("-")[2] or quant, stems)
        return next(filter(None, (_matching(kind, stems) for kind in MMPROJ_TYPES)), list(stems))


def _matching(quant: str | None, stems: Collection[str]) -> list[str]:
    if not quant:
        return list(stems)
    named = GGUF_FILE.fullmatch(quant)
    wanted = (named["stem"] if named else quant).lower()
    word = re.compile(rf"(?<![a-z0-9]){re.escape(wanted)}(?!\w)")  # Q4_K is not Q4_K_M, nor F16 BF16
    whole = [stem for stem in stems if stem.lower() == wanted]
    return whole or [stem for stem in stems if word.search(stem.lower())]


def short_form(text: str) -> str:
    """Without what model cards and Ollama add to a repository's name: `hf.co/` before it, and `:latest` after."""
    if not HUB_PREFIX.match(text):
        return text
    return HUB_PREFIX.sub("", text).rstrip("/").removesuffix("/tree/main").removesuffix(":latest")


def named_model(text: str) -> NamedModel:
    """The row of that name, in any case. Any other text stands for a pack with no drafter of its own."""
    return NAMED_MODELS.get(text.lower()) or NamedModel(Published(text))


def name_key(name: str) -> str:
    """What all spellings of a model's name have in common."""
    return short_form(name).lower().removesuffix(":latest")


def mmproj_source(reference: Reference) -> str:
    """The name of a repository's vision tower, which differs from that of its model of the same type."""
    quant = reference.quant or MMPROJ
    revision = "" if reference.revision == "main" else f"@{reference.revision}"
    return f"{reference.repo}:{quant if is_mmproj(quant) else f'{MMPROJ}-{quant}'}{revision}"


def is_mmproj(name: str) -> bool:
    return MMPROJ in name.lower()


def is_gguf(name: str) -> bool:
    return name.lower().endswith(".gguf")


def is_weights(name: str) -> bool:
    return name.endswith(".safetensors") or is_gguf(name)
