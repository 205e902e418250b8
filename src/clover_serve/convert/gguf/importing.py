"""An import from start to end: what each choice would give, and the writing of the pack."""

import logging
import math
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from clover_serve.convert.writing import RECORD, as_json, write_pack
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from clover_serve.util.home import data_folder
from clover_serve.util.json_fields import JsonFields
from .contents import contents_of
from .formats import WIDTHS, ImportChoice, TensorFormat, choose_formats, piece_of, sampled_error, specs_of
from .header import GgufFile
from .settings import Json
from .views import TensorView

log = logging.getLogger(__name__)

FORMAT = 1
"""Raise it when the same file and choice would give another pack. Earlier imports are then not reused."""

CHOICES: tuple[ImportChoice, ...] = ("default", *WIDTHS, "exact")
SAMPLED_TENSORS = 4  # of each type and form


@dataclass(frozen=True)
class ImportEstimate:
    """The size and the error that a choice would give."""

    size: int
    errors: dict[str, float]  # by GGUF type: the RMS error added, as a share of the values' RMS

    def __str__(self) -> str:
        errors = ", ".join(f"{kind} {error:.2%}" for kind, error in self.errors.items() if error)
        return f"{amount(self.size):>8}  {errors or 'none'}"


class Import:
    """The import of one GGUF file."""

    def __init__(self, file: GgufFile) -> None:
        self.file = file
        self.contents = contents_of(file)
        self.estimate = cache(self._estimate)

    @classmethod
    def open(cls, path: Path) -> "Import":
        return cls(GgufFile.open(path))

    def plan(self, choice: ImportChoice) -> list[tuple[TensorView, TensorFormat]]:
        return list(zip(self.contents.parts, choose_formats(self.contents.parts, choice), strict=True))

    @cached_property
    def requantized_types(self) -> list[str]:
        """Those that must be quantized again, or else grow."""
        return sorted({part.stored.type.name for part, form in self.plan("default") if form.requantized})

    @cached_property
    def choices(self) -> tuple[ImportChoice, ...]:
        """Those that apply to this file."""
        return CHOICES if any(form.requantized for _, form in self.plan(4)) else ("default", "exact")

    def menu(self) -> str:
        """Each choice, with its size and its error."""
        lines = [f"{self.file.path.name} takes {amount(self.file.size)}."]
        if self.requantized_types:
            lines[0] += (
                f" MLX cannot hold {' or '.join(self.requantized_types)} at that size without quantizing again."
            )
        lines.append(f"  {'choice':8}  {'size':>8}  added error (RMS, on a sample)")
        for choice in self.choices:
            lines.append(f"  {flag(choice):8}  {self.estimate(choice)}")
        return "\n".join(lines)

    def write(self, choice: ImportChoice, out: Path | None = None) -> Path:
        """Without `out`, the pack goes where `import_once` will find it, unless it is there already."""
        if choice not in self.choices:
            raise CloverError(f"Nothing in {self.file.path} would be quantized again. Leave out --bits.")
        for warning in self.contents.warnings:
            log.warning("%s", warning)
        if out is None:
            out = home_folder(self.file, choice)
            if out.exists():
                check_whole(out)
                with suppress(OSError):
                    (out / RECORD).touch()  # now the latest choice
                return out
        plan = self.plan(choice)
        record = {
            "import_format": FORMAT,
            "source": {
                "gguf": self.file.path.name,
                "size": self.file.size,
                "fingerprint": self.file.fingerprint,
            },
            "recipe": {"choice": choice, "norms": "zero-centred"},
        }
        pieces, errors = [piece_of(part, form) for part, form in plan], self.estimate(choice).errors
        write_pack(out, pieces, self._files(plan), record, lambda: {"sampled_error": errors}, "Importing")
        return out

    def _estimate(self, choice: ImportChoice) -> ImportEstimate:
        plan = self.plan(choice)
        alike: dict[tuple[str, TensorFormat], list[TensorView]] = defaultdict(list)
        for part, form in plan:
            alike[part.stored.type.name, form].append(part)
        squares: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for (kind, form), parts in alike.items():
            largest = sorted(parts, key=lambda part: part.size)[-SAMPLED_TENSORS:]
            count = sum(part.size for part in parts)
            squares[kind] += count * sum(sampled_error(part, form) for part in largest) / len(largest)
            counts[kind] += count
        size = sum(spec.nbytes for part, form in plan for spec in specs_of(part, form).values())
        return ImportEstimate(
            size, {kind: math.sqrt(squares[kind] / counts[kind]) for kind in sorted(counts)}
        )

    def _files(self, plan: list[tuple[TensorView, TensorFormat]]) -> dict[str, bytes]:
        contents = self.contents
        files = {"config.json": as_json(contents.config | quantization_settings(plan))}
        if contents.generation:
            files["generation_config.json"] = as_json(contents.generation)
        return files | (contents.vocabulary.files() if contents.vocabulary else {})


def quantization_settings(plan: list[tuple[TensorView, TensorFormat]]) -> Json:
    """For other MLX programs. Our loader goes by the tensors' shapes."""
    modules = {
        part.module: {"group_size": form.group_size, "bits": form.bits, "mode": form.mode}
        for part, form in plan
        if form.bits
    }
    return {"quantization": {**next(iter(modules.values())), **modules}} if modules else {}


def flag(choice: ImportChoice) -> str:
    return {"default": "default", "exact": "--exact"}.get(str(choice), f"--bits {choice}")


def imports_folder() -> Path:
    return data_folder("imports")


def pack_suffix(file: GgufFile, choice: ImportChoice) -> str:
    return f"-{file.fingerprint[:12]}-v{FORMAT}-{choice}"


def packs_of(file: GgufFile, choice: ImportChoice) -> list[Path]:
    """They are found by content, so a file may be moved or renamed."""
    return sorted(imports_folder().glob(f"*{pack_suffix(file, choice)}"))


def home_folder(file: GgufFile, choice: ImportChoice) -> Path:
    name = re.sub(r"[^\w.-]+", "_", file.path.stem, flags=re.ASCII)[:100].lstrip(".-")
    return next(iter(packs_of(file, choice)), imports_folder() / (name + pack_suffix(file, choice)))


def check_whole(folder: Path) -> None:
    """Refuses an import that has lost a file, or part of one."""
    with suppress(CloverError, OSError):
        files = JsonFields.read(folder / RECORD).section("files")
        sizes = {name: files.section(name).get("size") for name in files.values}
        # The small files are there to be edited.
        if sizes and all(
            (folder / name).stat().st_size == size or not name.endswith(".safetensors")
            for name, size in sizes.items()
        ):
            return
    raise CloverError(
        f"The earlier import in {folder} is damaged. Delete that folder, and it will be made again."
    )


def import_once(path: Path) -> Path:
    """The pack for a model's or a drafter's GGUF: the one last imported or chosen, or else a new default one."""
    file = GgufFile.open(path)
    if packs := [pack for choice in CHOICES for pack in packs_of(file, choice)]:
        latest = max(
            packs, key=lambda pack: (pack / RECORD).stat().st_mtime_ns if (pack / RECORD).exists() else 0
        )
        check_whole(latest)
        return latest
    job = Import(file)
    log.info("%s", job.menu())
    log.info("Importing it once, by the default. To choose otherwise, run `clover-serve import` on it.")
    return job.write("default")
