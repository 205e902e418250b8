import mlx.core as mx
import pytest

from tests.support.emulator import metal_kernel

needs_emulator = pytest.mark.skipif(
    mx.metal.is_available(), reason="kernels run on real Metal here, so the emulator is not used"
)


def run(body, x=None, *, header="", threads=64, groups=1, shape=None, dtype=mx.float32, **launch):
    """Runs `body` with input `x`, output `out`, and `i` as the thread's position. `T` is the type of `x`."""
    x = mx.arange(64.0) if x is None else x
    kernel = metal_kernel("probe", ["x"], ["out"], f"uint i = thread_position_in_grid.x;\n{body}", header)
    [out] = kernel(
        inputs=[x],
        template=[("T", x.dtype)],
        grid=(threads * groups, 1, 1),
        threadgroup=(threads, 1, 1),
        output_shapes=[shape or (threads * groups,)],
        output_dtypes=[dtype],
        **launch,
    )
    return out
