"""Compiles the C kernels for this processor, once, and keeps the result."""

import ctypes
import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

from clover_serve.kernels.backend import BackendUnavailableError
from clover_serve.util.files import atomic_write
from clover_serve.util.home import clover_home

SOURCES = Path(__file__).parent / "csrc"

# Without contraction, the compiler cannot round two copies of one loop differently.
FLAGS = ("-O2", "-std=gnu11", "-shared", "-fPIC", "-pthread", "-fvisibility=hidden", "-ffp-contract=off")

AVX2 = ("avx2", "fma")
AVX512 = (*AVX2, "avx512f", "avx512bw", "avx512dq", "avx512vl")
INSTRUCTION_SETS = {
    "avx512-zen": (*AVX512, "avx512vnni", "avx512bf16", "sse4a"),  # only AMD's processors have the last
    "avx512-vnni": (*AVX512, "avx512vnni"),
    "avx512": AVX512,
    "avx2": AVX2,
    "portable": (),
}
"""The processor features that each build needs, fastest first."""

CHECKSUM_BYTES = hashlib.sha256().digest_size

STOP_WITH_STDIN = ("/bin/sh", "-c", 'exec 3<&0; (read line <&3; kill 0) >/dev/null 2>&1 & exec "$@"', "sh")
"""Runs a command, and stops its process group when its input closes: at the latest, when this process ends."""


def usable_instruction_sets() -> list[str]:
    """The builds that this processor can run, fastest first."""
    features: set[str] = set()
    with suppress(OSError):
        features = set(Path("/proc/cpuinfo").read_text().replace("_", "").split())
    return [name for name, needed in INSTRUCTION_SETS.items() if features.issuperset(needed)]


def load_library(instruction_set: str) -> ctypes.CDLL:
    """The cached build, or a new one. If the cache cannot be used, the build lasts only for this process."""
    command = [*find_compiler(), *FLAGS, *(f"-m{feature}" for feature in INSTRUCTION_SETS[instruction_set])]
    name = f"cpu-{instruction_set}-{fingerprint(command)}.so"
    cached = clover_home() / "kernels" / name
    with suppress(OSError):
        if is_intact(cached.read_bytes()):
            return ctypes.CDLL(str(cached))
    try:
        with tempfile.TemporaryDirectory(prefix="clover-serve-") as folder:
            built = Path(folder) / name
            run_compiler([*command, "-o", str(built), *map(str, sorted(SOURCES.glob("*.c"))), "-lm"])
            with suppress(OSError):
                with atomic_write(cached, mode=0o777) as file:
                    file.write(with_checksum(built.read_bytes()))
                return ctypes.CDLL(str(cached))
            return ctypes.CDLL(str(built))
    except OSError as error:
        raise BackendUnavailableError(
            f"the compiled kernels cannot be stored or loaded ({error}); set CLOVER_HOME to a writable folder."
        ) from error


def with_checksum(library: bytes) -> bytes:
    """The loader ignores what follows a library's last section."""
    return library + hashlib.sha256(library).digest()


def is_intact(stored: bytes) -> bool:
    """Loading a library that was cut or altered can end the process, so it is checked first."""
    return stored == with_checksum(stored[:-CHECKSUM_BYTES])


def find_compiler() -> list[str]:
    if chosen := os.environ.get("CC", "").strip():
        with suppress(ValueError):
            program, *arguments = shlex.split(chosen)
            if path := shutil.which(program):
                return [path, *arguments]
        raise BackendUnavailableError(f"CC is {chosen!r}, which is not a program; correct it or unset it.")
    for program in ("cc", "gcc", "clang"):
        if path := shutil.which(program):
            return [path]
    raise BackendUnavailableError("no C compiler was found; install gcc or clang, or set CC.")


def fingerprint(command: list[str]) -> str:
    """Changes with the sources, the compiler, the system and the flags, which name the processor's features."""
    digest = hashlib.sha256(repr((command, platform.system(), platform.machine())).encode())
    digest.update(run_compiler([*command, "--version"]).encode())
    for source in sorted(SOURCES.glob("*.[ch]")):
        digest.update(source.name.encode() + source.read_bytes())
    return digest.hexdigest()[:16]


def run_compiler(command: list[str]) -> str:
    """What it printed. Neither it nor its children outlive the call, even if this process is killed."""
    watched, held = os.pipe()
    try:
        result = subprocess.run(
            [*STOP_WITH_STDIN, *command],
            stdin=watched,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
            check=False,
        )
    except OSError as error:
        reason = str(error)
    else:
        if result.returncode == 0:
            return result.stdout
        lines = result.stderr.strip().splitlines() or [f"exit status {result.returncode}"]
        reason = next((line for line in lines if "error" in line), lines[0])
    finally:
        os.close(watched)
        os.close(held)
    raise BackendUnavailableError(f"{command[0]} failed ({reason}); set CC to a working gcc or clang.")
