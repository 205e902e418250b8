"""Compiles a kernel's source for the host.

Clang turns the source into LLVM's text form, where every pointer still shows its address space. `instrument`
puts a check before each access there, and clang then optimises the result into a shared library.
"""

import ctypes
import hashlib
import json
import platform
import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache
from importlib import metadata, resources
from pathlib import Path

from numpy._core._multiarray_umath import __cpu_features__ as cpu_features

from tests.support.emulator import rules
from tests.support.emulator.errors import CompileError
from tests.support.emulator.instrument import instrument

HERE = Path(__file__).parent
CACHE = HERE.parents[1] / ".pytest_cache" / "emulator"
MAX_BUFFERS = 31
MAX_FRAME_BYTES = 32768

# AVX-512 stays off: the fiber switch does not declare its extra registers.
_TARGET = ["-fPIC", *(["-march=x86-64-v3", "-mno-red-zone"] if platform.machine() == "x86_64" else [])]
_FRONT_END = [
    *("-x", "c++", "-std=c++23", "-nostdinc", "-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics"),
    *("-fdeclspec", "-fsigned-char", "-fwrapv", "-fno-strict-aliasing", "-fno-strict-float-cast-overflow"),
    *("-fvisibility=hidden", "-fno-math-errno", "-fno-stack-protector", "-ftrivial-auto-var-init=pattern"),
    *("-fsanitize=array-bounds,integer-divide-by-zero,shift-exponent", "-fsanitize-trap=all"),
    *("-Xclang", "-disable-llvm-passes", "-O2"),
    *("-Werror=pre-c++20-compat", "-Werror=pre-c++23-compat", "-Werror=vla", "-Werror=return-type"),
    *("-Werror=missing-declarations", "-Wno-duplicate-decl-specifier", "-ferror-limit=4"),
    *("-isystem", str(HERE / "include"), "-S", "-emit-llvm"),
]
_UNSUFFIXED_FLOAT = re.compile(r"(?<![\w.])(?:(?:\d+\.\d*|\.\d+)(?:[eE][-+]?\d+)?|\d+[eE][-+]?\d+)(?![\w.])")
_BACK_END = ["-O2", "-c", f"-Wframe-larger-than={MAX_FRAME_BYTES}", "-Werror=frame-larger-than"]


@dataclass(frozen=True)
class Program:
    name: str
    library: ctypes.PyDLL  # holds the interpreter's lock while it runs, which guards its globals
    buffers: list[str]  # the kernel's buffer parameters, in order
    regions: dict[int, str]  # names of those, and of the arrays that the source declares


@cache
def compile_kernel(source: str) -> Program:
    folder = CACHE / hashlib.sha256((_emulator_version() + source).encode()).hexdigest()[:32]
    buffers = re.findall(r"(\w+) \[\[buffer\(\d+\)\]\]", source)
    if len(buffers) > MAX_BUFFERS:
        raise CompileError(f"the kernel takes {len(buffers)} buffers, and Metal allows {MAX_BUFFERS}")
    if not folder.exists():
        _build(source, folder)
    arrays = json.loads((folder / "arrays.json").read_text())
    name = re.search(r"void custom_kernel_(\w+)", source)[1]
    return Program(name, ctypes.PyDLL(folder / "kernel.so"), buffers, dict([*enumerate(buffers), *arrays]))


def _build(source: str, folder: Path) -> None:
    """The folder appears whole or not at all, so processes can share the cache."""
    rules.check(source)
    CACHE.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=CACHE) as scratch:
        built = Path(scratch) / "built"
        built.mkdir()
        plain = _zig("clang", *_TARGET, *_FRONT_END, "-", "-o", "-", text=_translation_unit(source))
        checked, arrays = instrument(plain)
        _zig("clang", *_TARGET, *_BACK_END, "-x", "ir", "-", "-o", f"{scratch}/kernel.o", text=checked)
        _zig("ld.lld", "-shared", f"{scratch}/kernel.o", "-o", f"{built}/kernel.so")
        (built / "arrays.json").write_text(json.dumps(list(arrays.items())))
        try:
            built.rename(folder)
        except OSError:
            if not folder.exists():
                raise


def _translation_unit(source: str) -> str:
    """The source, less what only Metal can parse, and a function that calls the kernel for one thread."""
    code = rules.without_comments(source)
    name, parameters = re.search(r"\[\[kernel\]\] void (\w+)\((.*?)\) \{\n", code, re.DOTALL).groups()
    if instance := re.search(r"\ntemplate \[\[host_name.* decltype\((.*)\) .*;\n$", code):
        name, code = instance[1], code[: instance.start()]

    arguments = []
    for kind, attribute, index in re.findall(r"(\S.*) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", parameters):
        if attribute == "buffer":
            arguments.append(f"{'*' * kind.endswith('&')}({kind[:-1]}*)emu_::address_of({index})")
        else:
            arguments.append(f"emu_::attribute::{attribute}()")

    code = code.replace(parameters, re.sub(r"\[\[.*\]\]", "", parameters)).replace("[[kernel]]", "static")
    code = re.sub(r"#\s*include\s*<metal_\w+>", "", code)
    code = _UNSUFFIXED_FLOAT.sub(r"\g<0>f", code)  # Metal has no double
    code = rules.THREADGROUP_VARIABLE.sub(r"\1[[clang::loader_uninitialized]] static \2", code)
    entry = f"void emu_thread_body() {{ {name}({', '.join(arguments)}); }}"
    return f'#include <prelude.h>\n#line 1 "kernel.metal"\n{code}\n{entry}\n'


def _zig(*arguments: str, text: str = "") -> str:
    command = [str(resources.files("ziglang") / "zig"), *arguments]
    result = subprocess.run(command, input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(result.stderr[:6000])
    return result.stdout


@cache
def _emulator_version() -> str:
    if platform.machine() == "x86_64" and not cpu_features["AVX2"]:
        raise OSError("On x86-64 the Metal emulator needs a processor with AVX2.")
    files = [
        *sorted((HERE / "include").glob("*.h")),
        *(HERE / f"{n}.py" for n in ("compiler", "instrument", "rules")),
    ]
    tools = [platform.machine(), metadata.version("ziglang"), metadata.version("mlx")]
    return "".join([*tools, *(file.read_text() for file in files)])
