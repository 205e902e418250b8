"""List the shaders' branches that the start-up check takes only one way, under the Metal emulator.

    python -m benchmarks.check_coverage

A fault in the other way would pass the check on a Mac. The exit status is 1 if any such branch is not a guard
of a grid's edge. Those depend on a model's widths, and the check runs at the served model's own.
"""

import sys

from clover_serve.engine.startup import check_kernels
from clover_serve.kernels import metal
from tests.support.emulator import kernel_factory
from tests.support.emulator.branches import one_way_branches
from tests.support.stack import DFLASH2, PACK, QWEN, load_decoders

EDGE_GUARDS = (
    "add_norm.metal: column < uint(WIDTH)",
    "attend_split.metal: first_query < GROUP * rows",
    "conv_in.metal: row < normed_shape[0]",
    "split_context.metal: head < HEADS",
    "split_heads.metal: head < HEADS + 2 * KV_HEADS",
)


def main() -> bool:
    with one_way_branches() as found:
        for model, drafter in ((PACK, None), (QWEN, DFLASH2)):
            decoders = load_decoders(model, metal.backend(kernel_factory()), drafter=drafter, chunk=4096)
            check_kernels(decoders)
            if disabled := decoders.target.kernels.disabled:
                sys.exit(f"Kernels failed their check: {disabled}")
    print(*sorted(found), sep="\n")
    return any(not branch.startswith(EDGE_GUARDS) for branch in found)


if __name__ == "__main__":
    sys.exit(main())
