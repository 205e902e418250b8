"""What Metal 3.1 refuses and a C++ compiler accepts, found in the text of the source."""

import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

import mlx.core as mx

from tests.support.emulator.errors import CompileError

_SPACE = r"\b(?:device|constant|threadgroup|thread)\b"
_BUILT_IN_TYPE = (
    r"(?:packed_)?(?:bool|u?char|u?short|u?int|u?long|half|bfloat|float)[234]?|void|size_t"
    r"|(?:u?int|b?float)\d+_t|atomic_\w+|simdgroup_\w+8x8|(?:vec|atomic|simdgroup_matrix)\s*<[^<>;]*>"
)
THREADGROUP_VARIABLE = re.compile(
    r"(?<=[;{}\n])([ \t]*)"
    r"((?:alignas\(\w+\)\s*)?(?:volatile\s+)?threadgroup\s[\w\s:]+(?:<[^;>]*>\s*\w+\s*)?[\[;,])"
)
_FORBIDDEN = {
    r"\bdouble\b|\blong\s+long\b": "Metal has no double and no long long",
    r"\bstd\s*::": "Metal has no std namespace",
    r"(?:[=(,]|\breturn)\s*\[[^\[\]]*\]\s*[({]": "Metal 3.1 has no lambdas",
    r"(?<!\[\[)\b(?:kernel|vertex|fragment|new|delete|goto|virtual|try|throw|register|thread_local)\b": (
        "this word is reserved, or unsupported, in Metal"
    ),
    r"\bthread_elements\b": "the layout of a simdgroup matrix is undocumented; use simdgroup_store",
    r"\b(?:emu|EMU)_\w*": "this name belongs to the emulator",
}


def without_comments(source: str) -> str:
    """Lines keep their numbers."""
    return re.sub(r"//[^\n]*|/\*.*?\*/", lambda m: "\n" * m[0].count("\n") or " ", source, flags=re.DOTALL)


def check(source: str) -> None:
    code = re.sub(r'"[^"\n]*"', '""', without_comments(source))
    for position, reason in _violations(code):
        line = code.count("\n", 0, position)
        raise CompileError(f"line {line + 1}: {reason}:\n{source.splitlines()[line]}")


def _violations(code: str) -> Iterator[tuple[int, str]]:
    for pattern, reason in _FORBIDDEN.items():
        for match in re.finditer(pattern, code):
            yield match.start(), reason

    named_types = re.findall(r"\b(?:typename|class|struct|using)\s+(\w+)", code)
    types = "|".join([_BUILT_IN_TYPE, *named_types])
    qualifiers = rf"(?:(?:{_SPACE}|\b(?:const|volatile|unsigned|metal\s*::))\s*)*"
    for match in re.finditer(rf"{qualifiers}\b(?:{types})(?!\w)\s*{qualifiers}(?:\*|&(?!&))", code):
        if not re.search(_SPACE, match[0]):
            yield match.start(), "a pointer or reference needs an address space"

    outline = _file_scope(code)
    for match in re.finditer(r"^[ \t]*((?:\w+[ \t]+)+)\w+\s*(?:\[[^\]]*\]\s*)*=", outline, re.MULTILINE):
        if not {"constant", "using", "namespace", "typename"} & set(match[1].split()):
            yield match.start(), "a variable at file scope must be in the constant address space"
    for position, name in _definitions(outline):
        if name in _mlx_names():
            yield position, f"MLX's utils.h, which goes before every kernel, already defines {name}"
    for match in THREADGROUP_VARIABLE.finditer(code, 0, code.index("[[kernel]]")):
        yield match.start(), "threadgroup variables must be declared in the kernel's body"


def _file_scope(code: str) -> str:
    """`code` with everything inside braces and parentheses blanked."""
    depth, kept = 0, []
    for character in code:
        depth -= character in "})"
        kept.append(character if depth == 0 or character == "\n" else " ")
        depth += character in "{("
    return "".join(kept)


def _definitions(outline: str) -> Iterator[tuple[int, str]]:
    pattern = (
        r"(?:\bstruct|\busing|#define)\s+(?!namespace)(\w+)|\btypedef\b[^;]*?(\w+)\s*;"
        r"|\b(\w+)\s*\(\s*\)\s*\{|\bconst(?:ant|expr)\b[\w\s]*?(\w+)\s*="
    )
    for match in re.finditer(pattern, outline):
        yield match.start(), match[match.lastindex]


@cache
def _mlx_names() -> frozenset[str]:
    folder = Path(mx.__file__).parent / "include/mlx/backend/metal/kernels"
    text = "".join((folder / f"{name}.h").read_text() for name in ("utils", "bf16", "complex", "defines"))
    return frozenset(name for _, name in _definitions(_file_scope(without_comments(text))))
