"""Time each feature through the interface that users call, against the plain case, at a small and a large size.

    python benchmarks/make_pack.py OUT --layers 8 --tokenizer FILE --template FILE
    python -m benchmarks.features requests OUT   # each protocol and request option, against plain Chat Completions
    python -m benchmarks.features servers OUT    # servers started with other flags, against a plain server
    python -m benchmarks.features formats        # one layer's products in each format, against 4 bits

The cases take turns. Each figure is the median, over the rounds, of a case's time divided by the plain case's.
"""

import argparse
import inspect
import time
from contextlib import ExitStack
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import mlx.core as mx

from benchmarks.rounds import Case, compare, timed
from clover_serve.kernels import cpu, reference
from clover_serve.kernels.cpu.layout import wait_for_huge_pages
from clover_serve.util.machine import chip
from tests.kernels.case import matrix, normal
from tests.support.serving import Endpoint, serve

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
SERVERS = {
    "plain": (),
    "--kv-bits 8": ("--kv-bits", 8),
    "--kv-bits 4": ("--kv-bits", 4),
    "--expert-cache, nine tenths held": ("--expert-cache", 3.3),
}
FORMATS = {
    "4 bits": {},
    "4 bits, groups of 32": {"group_size": 32},
    "3 bits": {"bits": 3},
    "5 bits": {"bits": 5},
    "8 bits": {"bits": 8},
    "NVFP4": {"dtype": mx.uint8, "group_size": 16},
}


class Size(NamedTuple):
    characters: int  # of the prompt; about four to a token
    tokens: int  # of the reply

    @property
    def text(self) -> str:
        return inspect.getsource(argparse)[: self.characters]


def posting(server: Endpoint, path: str, body: dict[str, Any]) -> Case:
    return partial(timed, lambda: server.http.post(path, json=body).raise_for_status())


def fresh(server: Endpoint, size: Size, **more: object) -> Case:
    """A prompt that the cache has not seen, and no reply."""
    numbers = count()
    return lambda: posting(
        server, COMPLETIONS, {"prompt": f"{next(numbers)} {more} {size.text}", "max_tokens": 1} | more
    )()


def replies(server: Endpoint, size: Size) -> dict[str, Case]:
    """Random weights do not end a reply, so each has its full length. After one round, the cache has the prompts."""
    text, limit = size.text, {"max_tokens": size.tokens}
    chat = {"model": "clover", "messages": [{"role": "user", "content": text}], **limit}
    text_schema = {
        "type": "object",
        "properties": {"text": {"type": "string", "minLength": 500}},
        "required": ["text"],
    }
    schema = {"type": "json_schema", "json_schema": {"name": "answer", "schema": text_schema}}
    tool = {"type": "function", "function": {"name": "write", "parameters": text_schema}}
    direct = chat | {"reasoning_effort": "none"}
    bodies = {
        "plain": (CHAT, chat),
        "streamed": (CHAT, chat | {"stream": True}),
        "Completions": (COMPLETIONS, {"prompt": text, **limit}),
        "Responses, streamed": (
            "/v1/responses",
            {"model": "clover", "input": text, "max_output_tokens": size.tokens, "stream": True},
        ),
        "Messages, streamed": ("/v1/messages", chat | {"stream": True}),
        "Ollama, streamed": (
            "/api/chat",
            {"model": "clover", "messages": chat["messages"], "options": {"num_predict": size.tokens}},
        ),
        "infill": ("/infill", {"input_prefix": text, "input_suffix": "\n", "n_predict": size.tokens}),
        "greedy": (CHAT, chat | {"temperature": 0}),
        "top_p with no top_k": (CHAT, chat | {"top_k": 0, "top_p": 0.9}),
        "20 logprobs": (CHAT, direct | {"logprobs": True, "top_logprobs": 20}),
        "a schema": (CHAT, direct | {"response_format": schema}),
        "a forced tool": (CHAT, direct | {"tools": [tool], "tool_choice": "required"}),
        "n of 4": (CHAT, chat | {"n": 4}),
    }
    return {name: posting(server, *request) for name, request in bodies.items()}


def products(rows: int, **form: Any) -> Case:
    """A DeltaNet layer's projection and its experts, at Clover's widths. The copies are too many for the caches."""
    backend, make = cpu.backend(), partial(matrix, 0, **{"dtype": mx.bfloat16} | form)
    layers = [(make(12352, 2048), make(33, 1024, 2048), make(33, 2048, 512)) for _ in range(3)]
    backend.interleave(each for layer in layers for each in layer)
    wait_for_huge_pages()
    x = normal(1, rows, 2048, dtype=mx.bfloat16)
    routes = reference.route(normal(2, rows, 33), None, 32, 8, True, None)

    def work() -> None:
        for projection, *banks in layers * max(1, 8 // rows):
            backend.operations["linear"](x, projection)
            backend.operations["experts"](x, *routes, *banks)

    return partial(timed, work)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("what", choices=("requests", "servers", "formats"))
    parser.add_argument("pack", type=Path, nargs="?", help="the folder that make_pack.py wrote")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    args = parser.parse_args()
    print(f"{chip()}, {cpu.thread_count()} threads, {args.rounds} rounds")
    if args.what == "formats":
        for rows in (1, 8, 200):
            compare(
                f"{rows} rows", {name: products(rows, **form) for name, form in FORMATS.items()}, args.rounds
            )
        return
    if not args.pack:
        parser.error(f"{args.what} needs a pack")
    with ExitStack() as stack:

        def started(flags: tuple[object, ...]) -> Endpoint:
            start, plain = time.perf_counter(), ("--drafter", "none", "--decode", "causal", "--context", 8192)
            server = stack.enter_context(serve("--model", args.pack / "model", *plain, *flags))
            print(f"Started in {time.perf_counter() - start:.1f} s with {list(flags)}")
            return server

        if args.what == "servers":
            servers = {name: started(flags) for name, flags in SERVERS.items()}
            for size in (Size(300, 6), Size(14_000, 24)):
                compare(
                    f"{size}", {name: replies(s, size)["plain"] for name, s in servers.items()}, args.rounds
                )
            prompts = {name: fresh(server, Size(1_200, 0)) for name, server in servers.items()}
            compare("A new prompt", prompts, args.rounds)
            return
        server = started(())
        for size in (Size(300, 6), Size(6_000, 32)):
            compare(f"{size}", replies(server, size), args.rounds)
        for size in (Size(100, 0), Size(1_200, 0)):
            scored = fresh(server, size, echo=True, logprobs=1)
            compare(f"A new prompt, {size}", {"plain": fresh(server, size), "scored": scored}, args.rounds)


if __name__ == "__main__":
    main()
