import ctypes
import os
import struct
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from clover_serve.util import machine


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(machine.platform, "system", lambda: "Darwin")


def install_libproc(monkeypatch, proc_pid_rusage):
    monkeypatch.setattr(ctypes, "CDLL", lambda path: SimpleNamespace(proc_pid_rusage=proc_pid_rusage))


def test_a_mac_reports_its_footprint_and_lifetime_peak(mac, monkeypatch):
    def proc_pid_rusage(pid, flavor, buffer):
        record = bytes(16) + struct.pack("35Q", *range(1000, 1035))
        assert (pid, flavor, ctypes.sizeof(buffer._obj)) == (os.getpid(), 4, len(record))
        ctypes.memmove(buffer, record, len(record))
        return 0

    install_libproc(monkeypatch, proc_pid_rusage)
    # In sys/resource.h, ri_phys_footprint is the 8th counter and ri_lifetime_max_phys_footprint the 29th.
    assert machine.memory_use() == (1007, 1028)


def test_a_mac_that_refuses_the_call_still_reports_memory(mac, monkeypatch):
    install_libproc(monkeypatch, lambda *_: -1)
    assert machine.memory_use().current > 1e6


def test_a_mac_names_its_chip(mac, monkeypatch):
    answers = {"machdep.cpu.brand_string": "Apple M5 Max\n"}
    monkeypatch.setattr(subprocess, "check_output", lambda command, text: answers[command[-1]])
    assert machine.chip() == "Apple M5 Max"


def test_a_chip_without_a_name_goes_by_its_architecture(monkeypatch, tmp_path):
    (tmp_path / "cpuinfo").write_text("processor\t: 0\nBogoMIPS\t: 50.00\n")
    monkeypatch.setattr(machine.platform, "system", lambda: "Linux")
    monkeypatch.setattr(machine, "PROC", tmp_path)
    assert machine.chip() == os.uname().machine


def test_the_peak_remembers_memory_that_was_freed():
    script = """
import mmap
from clover_serve.util.machine import memory_use
before = memory_use()
with mmap.mmap(-1, 200 << 20, flags=mmap.MAP_PRIVATE) as block:
    for _ in range(200):
        block.write(b"x" * (1 << 20))
after = memory_use()
assert after.peak - before.current > 150 << 20 > after.current - before.current, (before, after)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(
    ("membership", "limits", "expected"),
    [
        ("0::/a/b", {"a/b/memory.max": "max", "a/memory.max": "5000"}, 5000),
        ("0::/not/mounted", {"memory.max": "6000"}, 6000),
        ("4:memory:/a\n1:cpu:/\n0::/", {"memory/a/memory.limit_in_bytes": "7000"}, 7000),
        ("4:memory:/", {"memory/memory.limit_in_bytes": str(2**63 - 4096)}, None),
    ],
)
def test_total_memory_respects_a_container(monkeypatch, tmp_path, membership, limits, expected):
    for name, text in {"self/cgroup": membership, **limits}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    monkeypatch.setattr(machine, "PROC", tmp_path)
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    assert machine.total_memory() == (expected or psutil.virtual_memory().total)
