"""What is particular to the `cpu` back end: its builds, its cache, its threads and its exactness."""

import ctypes
import functools
import gc
import os
import select
import shlex
import signal
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.kernels import cpu, reference
from clover_serve.kernels.backend import BackendUnavailableError
from clover_serve.kernels.check import disagreement
from clover_serve.kernels.cpu import build
from clover_serve.kernels.cpu.arrays import address
from clover_serve.kernels.operands import Matrix
from clover_serve.util.errors import CloverError
from tests.kernels import cases_attention, cases_cpu, cases_moe, cases_recurrence
from tests.kernels.case import matrix, normal
from tests.kernels.test_operations import CASES, activation_type, arguments, expected

BF16, F16, F32 = mx.bfloat16, mx.float16, mx.float32


@functools.cache
def backend(instruction_set: str | None = None):
    if instruction_set not in (None, *build.usable_instruction_sets()):
        pytest.skip(f"this processor cannot run {instruction_set}")
    return cpu.backend(instruction_set)


@pytest.fixture(autouse=True)
def compiler():
    try:
        return build.find_compiler()
    except BackendUnavailableError as error:
        pytest.skip(str(error))


@pytest.fixture
def ops():
    return backend().operations


def identical(a: mx.array, b: mx.array) -> bool:
    return a.dtype == b.dtype and bool(mx.array_equal(a, b))


@pytest.mark.parametrize("instruction_set", build.INSTRUCTION_SETS)
def test_every_build_serves_every_operation_correctly(instruction_set):
    kernels = backend(instruction_set).operations
    one_of_each = {case.operation: name for name, case in reversed(CASES.items())}
    for name in (
        "attend_batch",
        "draw_batch",
        "router_linear",
    ):  # they save launches, which a CPU has none of
        del one_of_each[name]
    assert set(one_of_each) == set(kernels)
    for name in [*one_of_each.values(), *(f"{case.operation}-{case.id}" for case in cases_cpu.CASES)]:
        case, args = CASES[name], arguments(name)
        actual = kernels[case.operation](*args)
        assert actual is not None, name
        assert disagreement(actual, expected(name), case.dtype or activation_type(args)) is None, name


@pytest.mark.parametrize("dtype", [BF16, F16])
def test_16_bit_floats_are_converted_as_mlx_converts_them(ops, dtype):
    ids = mx.array([0, 1])
    values = mx.arange(2**16).astype(mx.uint16).view(dtype).reshape(2, -1)
    wide = ops["embed"](ids, Matrix(values), F32)
    assert mx.array_equal(wide, values.astype(F32), equal_nan=True)
    ties = wide * 0.5 + mx.roll(wide, 1) * 0.5
    for between in (ties, wide * 1.001, wide * 0.9999):
        assert mx.array_equal(
            ops["embed"](ids, Matrix(between), dtype), between.astype(dtype), equal_nan=True
        )


def test_rounded_activations_cost_less_than_plain_8_bit_blocks_of_32(ops):
    x = (normal(1, 16, 512) * mx.exp(normal(2, 16, 512))).astype(F16)
    weights = matrix(3, 256, 512, dtype=F16)
    dense, blocks = np.array(weights.dense(F32)).T, np.array(x, np.float32).reshape(-1, 32)
    step = np.abs(blocks).max(axis=1, keepdims=True) / 127
    exact, rounded = (b.reshape(16, -1) @ dense for b in (blocks, np.round(blocks / step) * step))
    error = np.linalg.norm(np.array(ops["linear"](x, weights), np.float32) - exact)
    assert error < 0.97 * np.linalg.norm(rounded - exact)
    precise = np.linalg.norm(np.array(ops["precise_linear"](x, weights)) - exact)
    assert precise < error / 100


# The type, bits and group size. At a width of 384, reads of four words pass the end of a row of scales.
INTERLEAVED = [
    (BF16, 4, 64),
    (BF16, 4, 32),
    (F16, 4, 64),
    (BF16, 8, 64),
    (BF16, 3, 32),
    (F32, 6, 128),
    (mx.uint8, 4, 16),
]


def twins(back_end, dtype, bits, group_size, *shape):
    plain, interleaved = (matrix(5, *shape, dtype=dtype, bits=bits, group_size=group_size) for _ in range(2))
    back_end.interleave([interleaved])
    assert interleaved.panel_rows and not identical(plain.weight, interleaved.weight)
    return plain, interleaved


@pytest.mark.parametrize("instruction_set", build.INSTRUCTION_SETS)
def test_interleaving_changes_no_bit_of_a_product(instruction_set):
    back_end = backend(instruction_set)
    ops = back_end.operations
    for format_ in INTERLEAVED:
        dense = twins(back_end, *format_, 96, 384)
        banks = list(
            zip(twins(back_end, *format_, 3, 256, 384), twins(back_end, *format_, 3, 384, 128), strict=True)
        )
        for dtype, rows in [*((BF16, rows) for rows in (*range(1, 10), 100)), (F32, 3)]:
            x = normal(rows, rows, 384, dtype=dtype)
            routes = mx.arange(2 * rows).reshape(rows, 2) % 3, normal(7, rows, 2)
            assert identical(*(ops["experts"](x, *routes, *pair) for pair in banks)), (format_, rows)
            for name in ("linear", "gated_linear", "precise_linear"):
                assert identical(*(ops[name](x, weights) for weights in dense)), (name, format_, rows)


@pytest.mark.parametrize("format_", INTERLEAVED)
def test_stock_mlx_still_reads_an_interleaved_matrix(format_):
    dense, gate_up, down = (
        twins(backend(), *format_, *shape) for shape in ((64, 384), (5, 256, 128), (5, 128, 128))
    )
    for read in (
        lambda weights: weights.dense(F32),
        lambda weights: weights.take(mx.array([63, 0, 17])).dense(F32),
        lambda weights: weights.take(slice(3, 40)).dense(F32),
        lambda weights: reference.linear(normal(1, 2, 384), weights),
    ):
        assert identical(*map(read, dense))
    routed = normal(1, 2, 128), mx.array([[4, 1], [1, 3]]), normal(2, 2, 2)
    assert identical(*(reference.experts(*routed, *pair) for pair in zip(gate_up, down, strict=True)))


def test_a_matrix_that_is_ragged_or_shares_an_array_is_not_interleaved():
    ragged, odd_scales, shared = (
        matrix(1, *shape, dtype=BF16) for shape in ((36, 128), (32, 192), (32, 128))
    )
    matrices = [ragged, odd_scales, shared, shared.with_arrays([shared.weight + 1, *shared.arrays[1:]])]
    mx.eval(before := [weights.dense(F32) for weights in matrices])
    backend().interleave(matrices)
    for weights, values in zip(matrices, before, strict=True):
        assert not weights.panel_rows and identical(weights.dense(F32), values)


# A drafted reply equals a plain one only if these hold to the last bit.


@pytest.mark.parametrize(
    ("name", "hidden"), [("bf16-4bit", 640), ("bf16-4bit", 1024), ("f32-3bit-g32", 640), ("f32-dense", 640)]
)
def test_a_rows_products_do_not_depend_on_the_other_rows(ops, name, hidden):
    x, ids, weights, gate_up, down = cases_moe.experts(name, 110, hidden=hidden)
    for run in (
        lambda rows: ops["experts"](x[rows], ids[rows], weights[rows], gate_up, down),
        lambda rows: ops["linear"](x[rows], gate_up.take(0)),
    ):
        together = run(slice(None))
        for rows in (slice(0, 1), slice(1, 4), slice(3, 8), slice(90, 110)):
            assert identical(run(rows), together[rows])


def test_the_recurrence_is_the_same_row_by_row_as_in_a_step_or_a_chunk(ops):
    projected, start, kept, weights = cases_recurrence.causal(cases_cpu.ODD_MEMORY, F32, 8, 2)
    outs, state = [], start
    for row in range(8):
        out, state = ops["delta_step"](
            projected[row : row + 1], state, mx.array([1]) if row else kept, weights
        )
        outs.append(out)
    for name in ("delta_step", "delta_chunk"):
        assert identical(ops[name](projected, start, kept, weights)[0], mx.concatenate(outs))


@pytest.mark.parametrize("length", [60, 508])
def test_a_row_attends_alike_whether_the_rows_before_it_are_fresh_or_cached(ops, length):
    queries, fresh, cache, _, gates, *rest = cases_attention.attend(cases_cpu.ODD_HEADS, 8, length, F32)
    together = ops["attend"](queries, fresh, cache, mx.array([length]), gates, *rest)
    cache = mx.pad(cache, [(0, 0), (0, 0), (0, 0), (0, 256), (0, 0)])
    cache[:, :, :, length : length + 8] = fresh
    for row in range(8):
        one = slice(row, row + 1)
        position = mx.array([length + row])
        alone = ops["attend"](queries[:, one], fresh[:, :, :, one], cache, position, gates[one], *rest)
        assert identical(alone, together[one])


THREADED = """
import hashlib
from clover_serve.kernels import cpu
from clover_serve.kernels.cpu import build
from tests.kernels import cases_moe

experts, args = cpu.backend().operations["experts"], cases_moe.experts("bf16-4bit", 100, hidden=1024)
results = {hashlib.sha256(bytes(experts(*args))).hexdigest() for _ in range(30)}
print(build.load_library(build.usable_instruction_sets()[0]).thread_count(), *results)
"""


@pytest.mark.usefixtures("ops")
def test_any_number_of_threads_gives_the_same_bits(pytestconfig):
    results = set()
    for threads in ("1", "2", "7"):
        environment = os.environ | {"CLOVER_THREADS": threads}
        command = [sys.executable, "-c", THREADED]
        printed = subprocess.check_output(command, env=environment, cwd=pytestconfig.rootpath, text=True)
        started, *digests = printed.split()
        assert started == threads
        results.update(digests)
    assert len(results) == 1


@pytest.mark.parametrize("value", ["0", "-2", "many", "1.5", "99999"])
def test_a_bad_thread_count_is_refused(monkeypatch, value):
    monkeypatch.setenv("CLOVER_THREADS", value)
    with pytest.raises(CloverError, match="CLOVER_THREADS"):
        cpu.backend()


def test_operands_that_do_not_fit_are_declined(ops):
    x, ids, weights, gate_up, down = cases_moe.experts("bf16-4bit", 2)
    table = gate_up.take(0)
    assert ops["linear"](x[:, :64], table) is None
    assert ops["linear"](x, table.with_arrays([table.weight, table.scales[1:], table.biases])) is None
    assert ops["experts"](x, ids, weights, gate_up, down.take(slice(2))) is None
    assert ops["experts"](x, ids + 13, weights, gate_up, down) is None
    for token in (-1, table.out_features):
        assert ops["embed"](mx.array([token]), table, BF16) is None
    projected, state, _, delta = cases_recurrence.causal(cases_cpu.ODD_MEMORY, F32, 1, 0)
    assert ops["delta_step"](projected, state, mx.array([9]), delta) is None
    queries, fresh, cache, _, *rest = cases_attention.attend(cases_cpu.ODD_HEADS, 1, 0, F32)
    assert ops["attend"](queries, fresh, cache, mx.array([257]), *rest) is None


def test_a_result_is_not_overwritten_by_the_next_call(ops):
    x, weights = cases_cpu.product(BF16, 1, 8, 64, 4, 64)
    first, second = ops["linear"](x, weights), ops["linear"](-x, weights)
    assert first.any() and identical(first, -second)


def test_a_dropped_memory_is_reused_unless_something_still_reads_it(ops):
    projected, state, kept, weights = cases_recurrence.causal((1, 12, 2, 10), F32, 3, 2)

    def memory(sign):
        return ops["delta_chunk"](sign * projected, state, kept, weights)[1].memory

    first = memory(1)
    values, place = np.array(first), ctypes.addressof(address(first))
    del first
    other = mx.array(np.ones_like(values))  # it would take the buffer, had MLX been given it back
    second = memory(1)
    assert ctypes.addressof(address(second)) == place != ctypes.addressof(address(other))
    view, lazy = second[1], second + 0
    mx.eval(view)
    del second
    assert not np.array_equal(memory(-1), values)
    assert np.array_equal(view, values[1]) and np.array_equal(lazy, values)


def test_weights_and_caches_are_let_go(ops):
    calls = {
        "linear": cases_cpu.product(BF16, 1, 4096, 1024, 4, 64),
        "attend": cases_attention.attend(cases_attention.TARGET, 1, 1000, BF16),
    }
    for name in calls:
        ops[name](*calls[name])
    weights, cache = calls["linear"][1], calls["attend"][2]
    held, size, cache = mx.get_active_memory(), weights.weight.nbytes + cache.nbytes, weakref.ref(cache)
    gc.disable()  # MLX updates a cache in place only if it is released at once
    try:
        del calls, weights
        assert cache() is None
        assert mx.get_active_memory() <= held - size
    finally:
        gc.enable()


@pytest.fixture
def source(tmp_path, monkeypatch):
    """A one-line library in place of the kernels, and an empty home."""
    monkeypatch.setattr(build, "SOURCES", tmp_path)
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "home"))
    file = tmp_path / "answer.c"
    file.write_text('__attribute__((visibility("default"))) int answer(void) { return 1; }')
    return file


def cached(source) -> dict:
    return {file: file.stat().st_ino for file in (source.parent / "home" / "kernels").iterdir()}


def test_a_build_is_reused_until_its_source_or_its_compiler_changes(source, monkeypatch, compiler):
    assert build.load_library("portable").answer() == 1
    first = cached(source)
    build.load_library("portable")
    assert cached(source) == first
    source.write_text(source.read_text().replace("return 1", "return 2"))
    assert build.load_library("portable").answer() == 2
    monkeypatch.setenv("CC", shlex.join([*compiler, "-DOTHER"]))
    build.load_library("portable")
    assert len(cached(source)) == 3


def test_simultaneous_first_builds_leave_one_whole_file(source):
    with ThreadPoolExecutor(4) as pool:
        assert [library.answer() for library in pool.map(build.load_library, ["portable"] * 4)] == [1] * 4
    assert len(cached(source)) == 1


def test_a_damaged_build_is_replaced(source, monkeypatch):
    build.load_library("portable")
    (file,) = cached(source)
    whole = file.read_bytes()
    damage = {"empty": b"", "cut": whole[:4096], "zeroed": whole[:4096] + bytes(4096) + whole[8192:]}
    for home, contents in damage.items():  # new paths, as the loader remembers those that it has opened
        damaged = source.parent / home / "kernels" / file.name
        damaged.parent.mkdir(parents=True)
        damaged.write_bytes(contents)
        monkeypatch.setenv("CLOVER_HOME", str(source.parent / home))
        assert build.load_library("portable").answer() == 1
        assert damaged.stat().st_size == len(whole) and damaged.read_bytes() != contents


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_no_compiler_outlives_a_stopped_build(tmp_path, stop):
    """The compiler's child holds a pipe open, which ends only when that child does."""
    os.mkfifo(alive := tmp_path / "alive")
    compiler = ["sh", "-c", f"(echo; exec sleep 60) > {shlex.quote(str(alive))} & wait"]
    program = f"from clover_serve.kernels.cpu import build; build.run_compiler({compiler})"
    with subprocess.Popen([sys.executable, "-c", program]) as process, alive.open("rb", buffering=0) as pipe:
        pipe.read(1)
        process.send_signal(stop)
        assert select.select([pipe], [], [], 30)[0] and pipe.read() == b""


def test_an_unwritable_home_does_not_stop_the_build(source, monkeypatch):
    monkeypatch.setenv("CLOVER_HOME", str(source / "below-a-file"))
    assert build.load_library("portable").answer() == 1


def test_a_failed_build_gives_the_compilers_reason_in_one_line(source):
    source.write_text("#error out of order")
    with pytest.raises(BackendUnavailableError, match="out of order") as failure:
        cpu.backend()
    assert "\n" not in str(failure.value)


def test_a_missing_compiler_is_named_as_the_cause(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(BackendUnavailableError, match="no-such-compiler"):
        cpu.backend()
    monkeypatch.delenv("CC")
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(BackendUnavailableError, match="no C compiler"):
        cpu.backend()
