"""Serve a true-size pack, and have the official `openai` client stream a chat reply in each mode.

    python benchmarks/make_pack.py OUT [--tokenizer FILE --template FILE]
    python -m benchmarks.true_size OUT

Each request declares a tool, attaches a PDF and uses the default controls.
In each mode, a second one must call the tool.
The second table sets `auto` beside `causal`. The random drafter is useless, so `auto` should stop using it.
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

from tests.support.documents import file_part, pdf
from tests.support.serving import Endpoint, serve

NOTES = file_part(pdf("A hash table maps keys to buckets."), "notes.pdf")
QUESTION = [{"role": "user", "content": [NOTES, {"type": "text", "text": "Explain these notes."}]}]
PARAMETERS = {
    "type": "object",
    "properties": {"topic": {"enum": ["tables", "trees"]}},
    "required": ["topic"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "look_up", "parameters": PARAMETERS}}]


def chat(server: Endpoint, mode: str, tokens: int, seed: int = 0) -> tuple[str, dict[str, Any]]:
    """The reply's text, and the server's timings."""
    chunks = list(
        server.client.chat.completions.create(
            model="any",
            messages=QUESTION,
            max_tokens=tokens,
            tools=TOOLS,
            temperature=1.0,
            seed=seed,
            stream=True,
            stream_options={"include_usage": True},
            extra_body={"decode": mode, "ignore_eos": True},
        )
    )
    deltas = [chunk.choices[0].delta for chunk in chunks if chunk.choices]
    text = "".join(delta.content or getattr(delta, "reasoning_content", None) or "" for delta in deltas)
    return text, chunks[-1].timings


def call(server: Endpoint, mode: str) -> dict[str, Any]:
    """The arguments of a forced call, made after a little thinking."""
    reply = server.client.chat.completions.create(
        model="any",
        messages=QUESTION,
        tools=TOOLS,
        tool_choice="required",
        parallel_tool_calls=False,
        extra_body={"decode": mode, "thinking_budget": 4},
    )
    return json.loads(reply.choices[0].message.tool_calls[0].function.arguments)


def rate(timings: dict[str, Any]) -> float:
    return (timings["predicted_n"] - timings["first_n"]) / timings["predicted_ms"] * 1000


def peak_gb(server: Endpoint) -> float:
    return server.http.get("/health").json()["memory"]["peak_bytes"] / 1e9


def auto_and_causal(server: Endpoint, seed: int) -> tuple[float, float]:
    """Their rates on one reply. They take turns to go first."""
    modes = ("causal", "auto") if seed % 2 else ("auto", "causal")
    rates = {mode: rate(chat(server, mode, 64, seed)[1]) for mode in modes}
    return rates["auto"], rates["causal"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote")
    parser.add_argument("--pairs", type=int, default=30, help="for the second table; default: %(default)s")
    args = parser.parse_args()
    pack, start = args.pack, time.perf_counter()
    with serve("--model", pack / "model", "--drafter", pack / "drafter") as server:
        health = server.http.get("/health").json()
        print(f"Ready in {time.perf_counter() - start:.0f} s on the {health['kernels']} kernels.")
        tokens = server.http.post("/tokenize", json={"messages": QUESTION}).json()
        prompt = server.http.post("/detokenize", json=tokens).json()["prompt"]
        print(f"The PDF's text is {'in' if 'keys to buckets' in prompt else 'MISSING from'} the prompt.")
        chat(server, "causal", 8)  # which puts the prompt in the cache for all
        for mode in health["modes"]:
            text, timings = chat(server, mode, 16)
            print(f"{mode:10} {rate(timings):6.2f} tok/s  {timings['cycles']:3} cycles  {text[:50]!r}")
            print(f"{'':10} look_up({call(server, mode)})")
        print(f"Peak memory: {peak_gb(server):.2f} GB")
        pairs = [auto_and_causal(server, seed) for seed in range(args.pairs)]
        for auto, causal in pairs:
            print(f"auto {auto:.2f}, causal {causal:.2f} tok/s: {auto / causal:.3f}")
        print(f"Median: {statistics.median(auto / causal for auto, causal in pairs):.3f}")
        print(f"Peak memory, with those replies in the prefix cache: {peak_gb(server):.2f} GB")


if __name__ == "__main__":
    main()
