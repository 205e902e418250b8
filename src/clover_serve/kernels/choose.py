"""The choice of a back end for this machine."""

import logging

import mlx.core as mx

from clover_serve.core import BackendName
from clover_serve.util.errors import CloverError
from . import cpu, metal
from .backend import Backend, BackendUnavailableError, on_gpu
from .dispatch import REFERENCE

log = logging.getLogger(__name__)


def choose_backend(name: BackendName) -> Backend:
    if name == "auto":
        name = "metal" if mx.metal.is_available() else "reference" if on_gpu() else "cpu"
    if name == "metal":
        if not mx.metal.is_available():
            raise CloverError("--kernels metal needs a Mac with Apple silicon. Use --kernels auto.")
        if mx.is_available(gpu := mx.Device(mx.DeviceType.gpu)):  # an earlier model may have chosen the CPU
            mx.set_default_device(gpu)
        return metal.backend()
    if name == "cpu":
        mx.set_default_device(mx.Device(mx.DeviceType.cpu))
        try:
            return cpu.backend()
        except BackendUnavailableError as error:
            log.warning("The cpu kernels are unavailable: %s Using the much slower reference kernels.", error)
    return REFERENCE
