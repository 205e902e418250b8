"""Serve a trained model, and check its tokens against mlx-lm's, its drafting against `causal`, and `eval`.

    python -m benchmarks.check_model qwen3.5-0.8b --kernels metal
    python -m benchmarks.check_model STANDIN --reference SMOLLM2

It exits with 1 if any check fails. The macOS workflow runs the first command.
"""

import argparse
import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import httpx2
import mlx.core as mx
from mlx_lm.utils import load_model

from clover_serve.bench.servers import clover_server
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.store.resolve import resolve

PASSAGE = (
    "The keeper climbed the ninety steps at dusk, trimmed the wick, and wrote the weather in a green book."
)
PROMPTS = (
    f"<|im_start|>user\nRepeat this exactly: {PASSAGE}<|im_end|>\n<|im_start|>assistant\n{PASSAGE[:26]}",
    'def is_prime(n):\n    """Whether n is a prime number."""\n',
)
"""Every drafter, prompt lookup included, can draft the first one's reply."""

GREEDY = {"temperature": 0, "presence_penalty": 0, "repetition_penalty": 1, "ignore_eos": True}
NEAR_TIE = {"float32": 0.01, "auto": 1.0}
"""In nats. Two sound engines may order tokens that are this close either way."""

Result = tuple[bool, str]


def check_tokens(url: str, modes: list[str], model: Path, args: argparse.Namespace) -> Iterator[Result]:
    reference, _ = load_model(args.reference or model)
    reference.set_dtype(mx.float32)
    tokenizer, near_tie = Tokenizer.load(model), NEAR_TIE[args.dtype]
    accepted = {mode: 0 for mode in modes if mode not in ("causal", "diffusion")}

    def complete(prompt: list[int], mode: str) -> tuple[list[int], int]:
        body = {
            "prompt": prompt,
            "max_tokens": args.tokens,
            "decode": mode,
            "return_token_ids": True,
            **GREEDY,
        }
        reply = (
            httpx2.post(f"{url}/completions", json=body, timeout=None, trust_env=False)
            .raise_for_status()
            .json()
        )
        return reply["choices"][0]["token_ids"], reply["timings"]["draft_n_accepted"]

    for number, prompt in enumerate(map(tokenizer.encode, PROMPTS), 1):
        causal, _ = complete(prompt, "causal")
        logits = reference(mx.array([prompt + causal[:-1]]))[0, len(prompt) - 1 :]
        behind = logits.max(axis=1, keepdims=True) - logits  # how far each token is from mlx-lm's choice
        gaps = [behind[place, token].item() for place, token in enumerate(causal)]
        summary = (
            f"{gaps.count(0)} of {len(gaps)} tokens are mlx-lm's, and the furthest is {max(gaps):.3f} behind"
        )
        yield len(gaps) == args.tokens and all(gap <= near_tie for gap in gaps), f"prompt {number}: {summary}"
        for mode in accepted:
            tokens, count = complete(prompt, mode)
            accepted[mode] += count
            same = next(
                (n for n, pair in enumerate(zip(tokens, causal, strict=True)) if len(set(pair)) > 1),
                len(causal),
            )
            agrees = same == len(causal) or behind[same, tokens[same]].item() <= near_tie
            yield agrees, f"prompt {number}: `{mode}` gives {same} of `causal`'s {len(causal)} tokens"
    yield any(accepted.values()), f"accepted drafts: {accepted}"


def check_eval(url: str, only: str | None) -> Iterator[Result]:
    command = [sys.executable, "-m", "clover_serve", "eval", "--quick", "--json", "--url", url]
    done = subprocess.run([*command, *(["--only", only] if only else [])], stdout=subprocess.PIPE, check=True)
    for score in json.loads(done.stdout)["results"]:
        yield score["status"] != "suspect", "eval {check}, {name}: {result} ({status})".format(**score)


def checks(args: argparse.Namespace) -> Iterator[Result]:
    flags = [f"--model={args.model}", f"--kernels={args.kernels}", f"--dtype={args.dtype}", "--context=8192"]
    found = resolve(args.model, None)
    with clover_server(flags) as client:
        health = client.health()
        yield (
            args.kernels in ("auto", health["kernels"]),
            "{kernels} kernels, {dtype}, {device}".format(**health),
        )
        yield from check_tokens(client.url, health["modes"], found.model, args)
        yield from check_eval(client.url, args.only)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model")
    parser.add_argument("--reference", type=Path, help="the folder that mlx-lm loads (default: the model's)")
    parser.add_argument("--kernels", default="auto")
    parser.add_argument("--dtype", choices=NEAR_TIE, default="auto")
    parser.add_argument("--tokens", type=int, default=48, help="of each reply")
    parser.add_argument("--only", help="these checks of `eval`")
    failures = 0
    for passed, text in checks(parser.parse_args(argv)):
        print(f"{'ok' if passed else 'FAILED':7}{text}", flush=True)
        failures += not passed
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
