"""An import from start to end: what each choice would give, and the writing of the pack."""

import logging
import math
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from clover_serve.convert.imports import FORMAT, RECORD, check_whole, home_folder, whole_imports
from clover_serve.convert.writing import as_json, write_pack
from clover_serve.util.disk import amount
from clover_serve.util.errors import CloverError
from .contents import contents_of
from .formats import WIDTHS, ImportChoice, TensorFormat, choose_formats, piece_of, sampled_error, specs_of
from .header import GgufFile
from .settings import Json
from .views import TensorView

log = logging.getLogger(__name__)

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

    def __init__(self, file: GgufFile, name: str | None = None) -> None:
        """`name` is what the source is called, if not by its file's name."""
        self.file, self.name = file, name or file.path.stem
        self.contents = contents_of(file)
        self.estimate = cache(self._estimate)

    @classmethod
    def open(cls, path: Path, name: str | None = None) -> "Import":
        return cls(GgufFile.open(path), name)

    def size(self, choice: ImportChoice) -> int:
        """That of the pack. It needs only the header."""
        return sum(spec.nbytes for part, form in self.plan(choice) for spec in specs_of(part, form).values())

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
            out = home_folder(self.name, self.file.fingerprint, choice)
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
        write_pack(
            out,
            pieces,
            self._files(plan),
            record,
            lambda: {"name": self.name, "sampled_error": errors},
            "Importing",
        )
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
        return ImportEstimate(
            self.size(choice), {kind: math.sqrt(squares[kind] / counts[kind]) for kind in sorted(counts)}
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


def import_once(path: Path, name: str | None = None) -> Path:
    """The pack for a model's or a drafter's GGUF: the one last imported or chosen, or else a new default one."""
    file = GgufFile.open(path)
    if packs := whole_imports(file.fingerprint):
        return check_whole(packs[0])
    job = Import(file, name)
    log.info("%s", job.menu())
    log.info("Importing it once, by the default. To choose otherwise, run `clover-serve import` on it.")
    return job.write("default")
