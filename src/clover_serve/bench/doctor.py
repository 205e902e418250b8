"""A report on this machine and the kernels, to paste into a bug report. It downloads nothing."""

import platform
import sys
from collections.abc import Iterator
from dataclasses import replace
from importlib.metadata import version

from clover_serve import __version__
from clover_serve.core import EngineOptions
from clover_serve.engine import device, startup
from clover_serve.engine.memory import GB
from clover_serve.engine.startup.autotune import Autotuner
from clover_serve.engine.startup.kernel_times import load_times
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.kernels import Kernels, reference
from clover_serve.kernels.backend import on_gpu
from clover_serve.kernels.cpu.layout import wait_for_huge_pages
from clover_serve.kernels.metal.probe import MATRIX_KERNELS, lacks_matrices
from clover_serve.store import fitting
from clover_serve.util import machine
from clover_serve.util.errors import CloverError
from clover_serve.weights.catalogue import CATALOGUE
from clover_serve.weights.synthetic import synthetic_checkpoint, tied_checkpoint
from .profile import VERIFY_ROWS, profiles, table


class Doctor:
    """Runs the checks of `clover-serve doctor`, and says whether all passed."""

    def __init__(self, options: EngineOptions, model: str | None = None) -> None:
        """The kernels are checked at the shapes of that named model, or else of the best one that fits."""
        self.options = options
        self.kernels = startup.start_kernels(options)
        self.fits = fitting.fits(fitting.Budget.here())
        self.model = model or (best.name if (best := fitting.best(self.fits)) else fitting.NAMES[-1])
        self._fast_path_works = True
        self._skipped = set(options.disabled_kernels)
        if lacks_matrices(device.device_name()):
            self._skipped.update(MATRIX_KERNELS)
            for name in MATRIX_KERNELS:
                self.kernels.disable(name, "skipped: this virtual GPU has no simdgroup matrices")

    @property
    def healthy(self) -> bool:
        return self.kernels.disabled.keys() <= self._skipped and self._fast_path_works

    def report(self) -> Iterator[str]:
        """Line by line, so that whatever was found stays on screen if a later step hangs."""
        system = (
            f"macOS {mac}" if (mac := platform.mac_ver()[0]) else f"{platform.system()} {platform.release()}"
        )
        yield f"clover-serve  {__version__} (Python {platform.python_version()}, MLX {version('mlx')})"
        yield f"System        {system}, {platform.machine()}"
        yield f"Chip          {device.device_name()}"
        limit = device.memory_limit()
        yield f"Memory        {machine.total_memory() / GB:.1f} GB, of which a model may use {limit / GB:.1f} GB"
        yield f"Kernels       {self.kernels.backend.name}"
        yield ""
        yield from fitting.table(self.fits)
        if not self.kernels.backend.operations:
            return
        yield ""
        yield from self._kernel_table()
        if self.healthy and CATALOGUE[self.model].drafter:
            yield from self._profile()
        for key, times in load_times().items():
            yield f"\nThe variants of each kernel, in ms, as timed when serving ({key}):"
            for bucket, seconds in times.items():
                yield f"{bucket:34}" + "  ".join(f"{name} {part * 1e3:.2f}" for name, part in seconds.items())

    def _profile(self) -> Iterator[str]:
        """With the variants that serving has chosen on this machine."""
        kernels = Kernels(self.kernels.backend)
        for name in self.kernels.disabled:
            kernels.disable(name, self.kernels.disabled[name])
        checkpoint = tied_checkpoint(kernels, self.model)
        try:
            decoders, _ = startup.load(checkpoint, replace(self.options, expert_cache=sys.maxsize))
        except CloverError:
            yield "\nThere is too little memory for the profile of a cycle."
            return
        if on_gpu():
            kernels.compiling = kernels.pipelined = True
            Autotuner(Warmup(decoders))
        elif kernels.backend.name == "cpu":
            wait_for_huge_pages()
        yield f"\nA draft and a verify of {VERIFY_ROWS} rows, and a prompt, on random weights of {self.model}'s shape."
        yield from table(profiles(decoders))

    def _kernel_table(self) -> Iterator[str]:
        kernels = self.kernels
        checkpoint = synthetic_checkpoint(kernels, shallow=True, name=self.model)
        # It has no files, so its experts must be resident.
        decoders, _ = startup.load(checkpoint, replace(self.options, expert_cache=checkpoint.nbytes))
        passed = startup.check_kernels(decoders)
        yield f"Each kernel against stock MLX, on random weights of {self.model}'s widths. Times are of one call."
        yield f"{'kernel':15} {'check':18} {'tuned ms':>9} {'stock ms':>9}"
        for name in reference.__all__:
            calls = [call for call in passed if call.name == name]
            if name in kernels.disabled:
                yield f"{name:15} {kernels.disabled[name]}"
            elif name == "pack_heads":
                yield f"{name:15} checked when serving with --kv-bits"
            elif not calls and name.endswith("_batch"):
                yield f"{name:15} streams are served one by one"
            elif not calls:
                yield f"{name:15} stock MLX is used, or this model does not need it"
            else:
                call = min(calls, key=lambda call: abs(call.rows - VERIFY_ROWS))
                tuned = call.seconds(kernels.tuned[name], repeats=5)
                stock = call.seconds(getattr(reference, name), repeats=5 if on_gpu() else 1)
                check = f"ok, {len(calls)} shape{'s' * (len(calls) > 1)}"
                yield f"{name:15} {check:18} {tuned * 1e3:9.3f} {stock * 1e3:9.3f}"
        if on_gpu():
            startup.speed_up(decoders, autotune=False)
            self._fast_path_works = kernels.compiling
            yield f"\nCompiled, pipelined cycles: {'ok' if kernels.compiling else 'FAILED'}"
