"""Fill a context of 131,072 tokens in quarters, and show how time and memory grow.

    python -m benchmarks.long_context [MODEL]

Attention makes the quarters cost a + b, a + 3b, a + 5b and a + 7b. Anything worse shows as a growing step.
"""

import argparse
import random

from tests.serving import serve

CONTEXT, REPLY = 131072, 32


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", nargs="?", default="demo")
    tokens = random.Random(0).choices(range(256), k=CONTEXT)
    with serve("--model", parser.parse_args().model, "--context", CONTEXT) as server:
        print("context  prefill s  ms a token after it  peak MB")
        for length in range(CONTEXT // 4, CONTEXT + 1, CONTEXT // 4):
            body = {
                "prompt": tokens[: length - REPLY],
                "max_tokens": REPLY,
                "ignore_eos": True,
                "decode": "causal",
            }
            reply = server.http.post("/v1/completions", json=body, timeout=None).json()
            timings, peak = reply["timings"], server.http.get("/health").json()["memory"]["peak_bytes"]
            print(
                f"{reply['usage']['total_tokens']:7} {timings['prompt_ms'] / 1000:10.1f} "
                f"{timings['predicted_ms'] / timings['cycles']:20.1f} {peak / 1e6:8.0f}"
            )


if __name__ == "__main__":
    main()
