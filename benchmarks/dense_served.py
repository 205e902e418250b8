"""Serve a pack on the `cpu` kernels, chat with it through the `openai` client, and list any kernel that stepped aside.

    python benchmarks/make_pack.py OUT --model qwen3.5-9b --layers 4
    python -m benchmarks.dense_served OUT [OUT ...]

Each lossless mode must give the causal reply.
"""

import argparse
import sys
from collections import Counter
from contextlib import closing
from pathlib import Path
from typing import Any
from unittest import mock

from clover_serve.api.address import listen
from clover_serve.api.app import create_app
from clover_serve.api.server import HttpServer
from clover_serve.cli.parsing import parse
from clover_serve.cli.serve import model_loader
from clover_serve.frontend.manager import ModelManager
from clover_serve.kernels import Kernels, cpu
from clover_serve.kernels.backend import Operation
from tests.support.serving import Endpoint

QUESTION = [{"role": "user", "content": "Explain how a hash table finds a key. " * 3}]


def replies(pack: Path) -> dict[str, str]:
    """By decoding mode."""
    drafter = pack / "drafter" if (pack / "drafter").exists() else "none"
    modes: dict[str, dict[str, Any]] = {"causal": {"decode": "causal"}, "auto": {}}
    if drafter != "none":
        modes["16 rows"] = {"decode": "dflash", "draft_width": 16}
    flags = [f"--model={pack / 'model'}", f"--drafter={drafter}", "--kernels=cpu", "--context=4096"]
    loader, manager = model_loader(parse(["serve", *flags, "--disk-cache=off"])), ModelManager()
    with (
        listen("127.0.0.1", 0, allow_remote=False) as port,
        HttpServer(create_app(manager), port) as server,
        closing(manager),
        closing(Endpoint(f"{server.url}/v1")) as endpoint,
    ):
        manager.open(loader.load(loader.first.name), loader)

        def chat(fields: dict[str, Any]) -> str:
            reply = endpoint.client.chat.completions.create(
                model="any", messages=QUESTION, max_tokens=6, seed=1, extra_body=fields | {"ignore_eos": True}
            )
            message = reply.choices[0].message
            return (getattr(message, "reasoning_content", None) or "") + (message.content or "")

        return {mode: chat(fields) for mode, fields in modes.items()}


def check(pack: Path) -> list[str]:
    """What went wrong, from the start-up on."""
    served, faults, bind = Counter[str](), set[str](), cpu.bind

    def watched(kernel: Operation, library: Any) -> Operation:
        operation = bind(kernel, library)

        def call(*args: object) -> object:
            if (result := operation(*args)) is None:
                faults.add(f"{kernel.__name__} declined")
            served[kernel.__name__] += 1
            return result

        return call

    with (
        mock.patch.object(cpu, "bind", watched),
        mock.patch.object(Kernels, "disable", lambda _, name, why: faults.add(f"{name} {why}")),
    ):
        texts = replies(pack)
    print(f"{pack}: {served.total()} calls of {len(served)} kernels; {texts}", flush=True)
    if len(set(texts.values())) > 1 or not texts["causal"]:
        faults.add("the replies differ, or are empty")
    return sorted(faults) if served else ["no tuned kernel ran"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packs", nargs="+", type=Path, metavar="OUT")
    found = [f"{pack}: {fault}" for pack in parser.parse_args().packs for fault in check(pack)]
    sys.exit("\n".join(found) or None)
