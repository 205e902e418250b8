"""How many agents on a shared prompt the memory plan runs at once, for Clover and its drafter. Nothing is loaded.

python -m benchmarks.agents_per_mac [--shared 32768]
"""

import argparse
from itertools import count

from clover_serve.engine.device import CACHE_THRESHOLD
from clover_serve.engine.job import HEADROOM
from clover_serve.engine.memory import MemoryPlan, mac_working_set, plan_memory
from clover_serve.kernels import Kernels
from clover_serve.model.kv_cache import CAPACITY_MULTIPLE, cache_capacity
from clover_serve.weights.synthetic import synthetic_checkpoint

OWN_TOKENS = (900, 4000, 16000)


def mac_plan(gib: int, kv_bits: int | None = None) -> MemoryPlan:
    checkpoint, limit = synthetic_checkpoint(Kernels(), shallow=False), mac_working_set(gib)
    checkpoint.target.kv_bits = kv_bits
    return plan_memory(checkpoint, limit, None, True, threshold=int(CACHE_THRESHOLD * limit))


def agents(plan: MemoryPlan, shared: int, own: int) -> int:
    """By the scheduler's rule: the prefix once, each agent's tail and state, and one restore point."""
    tail = cache_capacity(own + HEADROOM, CAPACITY_MULTIPLE, plan.context - shared)

    def needed(n: int) -> int:
        return (shared + n * tail) * plan.footprint.token + plan.states(n) + plan.footprint.point

    return next(n for n in count() if needed(n + 1) > plan.sequences)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shared", type=int, default=32768, help="default: %(default)s")
    shared = parser.parse_args().shared
    print(
        "Mac    --kv-bits  context  agents with",
        ", ".join(f"{own:,}" for own in OWN_TOKENS),
        "tokens of their own",
    )
    for gib in (32, 36, 48):
        for bits in (None, 8):
            plan = mac_plan(gib, bits)
            counts = "".join(f"{agents(plan, shared, own):6}" for own in OWN_TOKENS)
            print(f"{gib} GB  {bits or '':9}  {plan.context:7}{counts}")


if __name__ == "__main__":
    main()
