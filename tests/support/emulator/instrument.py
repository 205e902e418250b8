"""Rewrites a kernel's unoptimised LLVM text so that the runtime sees every access to shared memory."""

import itertools
import re
from graphlib import CycleError, TopologicalSorter

from tests.support.emulator.errors import CompileError

FIRST_ARRAY_REGION = 32  # buffers come first
MAX_REGIONS = 128

_ARRAY = re.compile(
    r'^(@[\w.$]+|@"[^"]+") = [^\n]*?addrspace\((\d)\) (?:global|constant) (.*)$', re.MULTILINE
)
_POINTER = r"ptr addrspace\((?P<space>\d)\) (?P<pointer>.+?), align (?P<align>\d+)(?:, !.*)?$"
_LOAD = re.compile(rf"^(?P<start>  %\S+ = load (?:volatile )?(?P<type>[^,]+)), {_POINTER}", re.MULTILINE)
_VALUE = r"(?P<type>ptr addrspace\(\d\)|<[^>]*>|\w+) (?:[^,(\n]|\(.*?\))+"
_STORE = re.compile(rf"^(?P<start>  store (?:volatile )?{_VALUE}), {_POINTER}", re.MULTILINE)


def instrument(module: str) -> tuple[str, dict[int, str]]:
    """Also returns the names of the threadgroup and constant arrays, by region."""
    if "addrspacecast" in module:
        raise CompileError("a cast cannot change a pointer's address space")
    if re.search(r"@llvm\.mem\w+(\.p0)?\.p[1-3]", module):
        raise CompileError("the emulator cannot copy a whole struct between address spaces; copy its fields")
    _refuse_recursion(module)
    module, arrays = _give_arrays_regions(module)
    serial = itertools.count()

    def checked(access: re.Match[str]) -> str:
        name, space = f"%emu.{next(serial)}", access["space"]
        writing, size = int(access.re is _STORE), _size_of(access["type"])
        return (
            f"  {name}.address = ptrtoint ptr addrspace({space}) {access['pointer']} to i64\n"
            f"  {name} = call ptr @emu_access(i64 {name}.address, i32 {space}, i64 {size},"
            f" i64 {access['align']}, i32 {writing}, i32 0)\n"
            f"{access['start']}, ptr {name}, align 1"
        )

    module = _STORE.sub(checked, _LOAD.sub(checked, module))
    return re.sub(r"call void @llvm\.ubsantrap\(i8 (\d+)\)", r"call void @emu_trap(i32 \1)", module), arrays


def _give_arrays_regions(module: str) -> tuple[str, dict[int, str]]:
    names, declarations = {}, []
    for region, (symbol, space, rest) in enumerate(_ARRAY.findall(module), FIRST_ARRAY_REGION):
        if region == MAX_REGIONS:
            raise CompileError("the kernel declares more variables than the emulator has regions")
        # As `address_of` in runtime.h.
        address = f"inttoptr (i64 {(2 * region + 1) << 47} to ptr addrspace({space}))"
        module = re.sub(rf"(?<=[ (]){re.escape(symbol)}(?![\w.$])", address, module)
        names[region] = _variable_name(symbol)
        declarations.append(
            f"  call void @emu_declare_array(i64 {region}, i32 {space},"
            f" ptr addrspacecast (ptr addrspace({space}) {symbol} to ptr),"
            f" i64 {_size_of(_leading_type(rest))})\n"
        )
    body = f"define hidden void @emu_declare_arrays() {{\n{''.join(declarations)}  ret void\n}}"
    return re.sub(r"declare [^\n]*@emu_declare_arrays\(\).*", lambda _: body, module), names


def _leading_type(text: str) -> str:
    depth = 0
    for end, character in enumerate(text):
        depth += (character in "[{<") - (character in "]}>")
        if character in " ," and depth == 0 and text.count('"', 0, end) % 2 == 0:
            return text[:end]
    return text


def _size_of(kind: str) -> str:
    return f"ptrtoint (ptr getelementptr ({kind}, ptr null, i32 1) to i64)"


def _variable_name(symbol: str) -> str:
    """A mangled symbol ends with the name's length, then the name."""
    for match in reversed(list(re.finditer(r"(?<=[EL])(\d+)(?=(\w+))", symbol))):
        if re.fullmatch(r"(_+\d+_?)?", match[2][int(match[1]) :]) and len(match[2]) >= int(match[1]):
            return match[2][: int(match[1])]
    return symbol


def _refuse_recursion(module: str) -> None:
    functions = re.findall(r"^define [^@]*@([\w.$]+)(.*?)^\}", module, re.MULTILINE | re.DOTALL)
    calls = {name: re.findall(r"\bcall [^@\n]*@([\w.$]+)\(", body) for name, body in functions}
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as cycle:
        raise CompileError(f"Metal has no recursion: {cycle.args[1][0]}") from None
