"""Branch coverage of the shaders: which way each `if`, loop and `?:` has gone under the emulator."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import resources
from unittest import mock

from clover_serve.kernels.metal import launch
from tests.support.emulator import kernel
from tests.support.emulator.rules import without_comments

FALSE, TRUE, AT_RUN_TIME = 1, 2, 4
MOST_BRANCHES = 512  # in one file

_BEFORE_CONDITION = re.compile(r"(?:[(\[,;{?]|\s:|[^=!<>]=|\breturn)\s*$")

_LOG = f"""
extern "C" __attribute__((visibility("default"))) int branch_log(int number, int seen) {{
  static char log[128 * {MOST_BRANCHES}];
  return log[number] |= seen;
}}
inline bool took(int number, bool fixed, bool way) {{
  branch_log(number, (way ? {TRUE} : {FALSE}) | (fixed ? 0 : {AT_RUN_TIME}));
  return way;
}}
#define BRANCH(number, ...) took(number, __builtin_constant_p(bool(__VA_ARGS__)), bool(__VA_ARGS__))
"""


def conditions(code: str) -> Iterator[tuple[int, int]]:
    """Where each condition starts and ends."""
    for match in re.finditer(r"\b(?:if|while) \(|\bfor \([^;]*; ", code):
        end, depth = match.end(), 0
        while depth or code[end] not in ");":
            depth += (code[end] == "(") - (code[end] == ")")
            end += 1
        yield match.end(), end
    for match in re.finditer(r"\s\?\s", code):
        start, depth = match.start(), 0
        while depth or code[start] == "=" or not _BEFORE_CONDITION.search(code[start - 8 : start]):
            start -= 1
            depth += (code[start] in ")]") - (code[start] in "([")
        statement = code[code.rfind(";", 0, start) + 1 : start].rpartition("{")[2]
        if not re.search(r"\b(constexpr|threadgroup) ", statement):  # those need constants
            yield start, match.start()


@contextmanager
def one_way_branches() -> Iterator[set[str]]:
    """Fills the set, at the end, with the conditions that were always true, or always false, in launches within.

    Those that a kernel's template decides are left out. So is what lies behind a branch that was never taken.
    """
    files = sorted(file.name for file in (resources.files(launch.__package__) / "shaders").iterdir())
    names, programs, found = {}, {}, set()
    read, build = launch.shader, kernel.compile_kernel

    def logging(file: str) -> str:
        code, insertions = without_comments(read(file)), []
        for number, (start, end) in enumerate(conditions(code), files.index(file) * MOST_BRANCHES):
            names[number] = f"{file}: {' '.join(code[start:end].split())}"
            insertions += [(start, f" BRANCH({number}, "), (end, ")")]
        for at, text in sorted(insertions, reverse=True):
            code = code[:at] + text + code[at:]
        return _LOG * (file == "common.h") + code

    with (
        mock.patch.object(launch, "shader", logging),
        mock.patch.object(kernel, "compile_kernel", lambda text: programs.setdefault(text, build(text))),
    ):
        yield found
    for number, name in names.items():
        seen = 0
        for program in programs.values():
            seen |= program.library.branch_log(number, 0)
        if seen in (AT_RUN_TIME | FALSE, AT_RUN_TIME | TRUE):
            found.add(f"{name} is always {bool(seen & TRUE)}")
