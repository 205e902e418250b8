"""The machine and this process: what the operating system reports, and the limits that it sets."""

import ctypes
import os
import platform
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

import psutil

PROC = Path("/proc")
CGROUPS = Path("/sys/fs/cgroup")
RUSAGE_INFO_V4 = 4

COMMAND_BUFFER_LIMITS = {"MLX_MAX_MB_PER_BUFFER": "2000", "MLX_MAX_OPS_PER_BUFFER": "100"}
"""MLX counts a whole bank of experts against the first limit, so by default it commits in every layer. These
give about five buffers a verify: few hand-overs, and an early start."""

RELAXED_WATCHDOG = {"AGX_RELAX_CDM_CTXSTORE_TIMEOUT": "1"}
"""While the display is on, macOS otherwise kills a command buffer that keeps the desktop waiting."""

RESIDENCY_RENEWAL = {"MLX_METAL_RESIDENCY_REFRESH_INTERVAL_MS": "1000"}
"""macOS lets go of wired buffers soon after the GPU idles, unless MLX keeps asking for them."""

CAFFEINATE = "/usr/bin/caffeinate"

Pressure = Literal["normal", "warning", "critical"]


class MemoryUse(NamedTuple):
    """Bytes that this process holds now, and the most that it has held."""

    current: int
    peak: int


class RusageInfoV4(ctypes.Structure):
    """macOS's `rusage_info_v4` (sys/resource.h): a UUID, then 35 counters. The kernel writes all of it."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("user_time_to_resident_size", ctypes.c_uint64 * 7),
        ("phys_footprint", ctypes.c_uint64),
        ("proc_start_abstime_to_logical_writes", ctypes.c_uint64 * 20),
        ("lifetime_max_phys_footprint", ctypes.c_uint64),
        ("instructions_to_runnable_time", ctypes.c_uint64 * 6),
    )


class SleepGuard:
    """Keeps a Mac from idle sleep while it is held. The display may still sleep. Elsewhere it does nothing."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def hold(self) -> None:
        if self._process is None and platform.system() == "Darwin":
            with suppress(OSError):
                # With -w it ends when we do, even if we are killed. Closing files would make Python fork.
                self._process = subprocess.Popen([CAFFEINATE, "-i", "-w", str(os.getpid())], close_fds=False)

    def release(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()

    def __enter__(self) -> None:
        self.hold()

    def __exit__(self, *_: object) -> None:
        self.release()


def raise_mac_limits(wired: bool) -> None:
    """These are read once, at MLX's first array or question about the GPU. What the user has set stands."""
    for name, value in (
        COMMAND_BUFFER_LIMITS | RELAXED_WATCHDOG | (RESIDENCY_RENEWAL if wired else {})
    ).items():
        os.environ.setdefault(name, value)


def chip() -> str:
    """The processor's name, such as `Apple M5 Max`."""
    name = ""
    with suppress(OSError, subprocess.SubprocessError):
        if platform.system() == "Darwin":
            name = subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True)
        else:
            name = _fields(PROC / "cpuinfo").get("model name", "")
    return name.strip() or platform.machine()


def total_memory() -> int:
    """Bytes of memory in the machine, or the limit of this process's container if that is lower."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def free_memory() -> int:
    """Bytes that this process could still take without swapping."""
    return min(psutil.virtual_memory().available, total_memory() - memory_use().current)


def memory_pressure() -> Pressure:
    """How badly the machine wants memory: macOS's own level, or elsewhere by the share that is free."""
    if platform.system() != "Darwin":
        share = free_memory() / total_memory()
        return "critical" if share < 0.02 else "warning" if share < 0.05 else "normal"
    level, size = ctypes.c_int(0), ctypes.c_size_t(ctypes.sizeof(ctypes.c_int))
    if sysctl := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        sysctl(
            b"kern.memorystatus_vm_pressure_level",
            ctypes.byref(level),
            ctypes.byref(size),
            None,
            ctypes.c_size_t(0),
        )
    return "critical" if level.value >= 4 else "warning" if level.value >= 2 else "normal"


def memory_use() -> MemoryUse:
    """The physical footprint on macOS, because resident size misses Metal buffers; resident size on Linux."""
    if platform.system() == "Darwin":
        info = RusageInfoV4()
        libproc = ctypes.CDLL("/usr/lib/libSystem.B.dylib")
        if libproc.proc_pid_rusage(os.getpid(), RUSAGE_INFO_V4, ctypes.byref(info)) == 0:
            return MemoryUse(info.phys_footprint, max(info.phys_footprint, info.lifetime_max_phys_footprint))
    else:
        # getrusage would not do: its peak survives exec, so it can be the parent's.
        with suppress(OSError, KeyError):
            status = _fields(PROC / "self" / "status")
            return MemoryUse(*(int(status[key].removesuffix("kB")) * 1024 for key in ("VmRSS", "VmHWM")))
    resident = psutil.Process().memory_info().rss  # a sandbox hides the better figures
    return MemoryUse(resident, resident)


def trim_heap() -> None:
    """Give the system the heap's free pages, which glibc would keep. Other allocators do so by themselves."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _fields(path: Path) -> dict[str, str]:
    pairs = (line.partition(":") for line in path.read_text(errors="replace").splitlines())
    return {key.strip(): value.strip() for key, _, value in pairs}


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's memory cgroup and of each one above it, since all of them bind."""
    try:
        memberships = (PROC / "self" / "cgroup").read_text().splitlines()
    except OSError:
        return
    for membership in memberships:
        _, controllers, path = membership.split(":", 2)
        if not controllers:
            root, filename = CGROUPS, "memory.max"
        elif "memory" in controllers.split(","):
            root, filename = CGROUPS / "memory", "memory.limit_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            with suppress(OSError, ValueError):  # not mounted here, or "max"
                yield int((root / level / filename).read_text())
