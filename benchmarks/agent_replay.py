"""Replay a coding agent's long conversation against the real command, and check two claims.

    python -m benchmarks.agent_replay [--model demo] [--turns 64] [--tokens 110000] [SERVE'S FLAGS]

1. Every follow-up restores all but its new tokens from the prefix cache.
2. The process's peak memory stays within the plan that the server printed. The plan covers weights, scratch,
   requests and their cache. It leaves out the interpreter and its libraries, so what the idle server holds
   beside its weights is measured at the start, printed, and taken off the peak.

Give a --memory-limit, or the plan is all the machine's memory and nothing is ever evicted. The demo's at 0.35 has
room for one whole context but not for two, as on a Mac that Clover only just fits.

The exit status is 1 if either fails. The model's own replies go back into the history. The rest is made up:
tool results, side requests, cancels and a compaction, in the forms that agents send them.
"""

import argparse
import json
import random
import re
import sys
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from statistics import median
from time import perf_counter
from typing import Any, Literal

from prometheus_client.parser import text_string_to_metric_families

from tests.support.serving import Endpoint, serve, wait_for

Json = dict[str, Any]

TURN_OPENING = 8
"""A restore point lies just before the tokens that open a turn, so up to this many are computed again."""

REPLY_TOKENS, THINKING_TOKENS = 96, 24
TURNS_AFTER_COMPACTION = 4
WORDS = "the file line test value name list return if for in not and of to is open read write error".split()  # noqa: SIM905
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": description,
            "parameters": {
                "type": "object",
                "properties": {parameter: {"type": "string", "maxLength": 16}},
                "required": [parameter],
            },
        },
    }
    for name, parameter, description in [
        ("read", "path", "Read a file."),
        ("grep", "pattern", "Search the project."),
        ("bash", "command", "Run a shell command."),
    ]
]


@dataclass(frozen=True)
class AgentReply:
    """A streamed reply, as the agent receives it."""

    message: Json
    tokens: list[int]
    prompt_tokens: int
    cached_tokens: int
    first_token_seconds: float


@dataclass(frozen=True)
class Turn:
    """One answered request. Memory is in bytes, as it stood after the reply."""

    kind: str
    reply: AgentReply
    old_tokens: int  # how much of its prompt the server had computed for this conversation
    prefix_cache: float
    memory: float
    peak: float

    @property
    def missed(self) -> bool:
        return self.reply.cached_tokens < self.old_tokens - TURN_OPENING


def chat(
    server: Endpoint, body: Json, hang_up: Literal["prompt", "reply"] | None = None
) -> AgentReply | None:
    """A streamed chat completion. With `hang_up`, None: the connection closes during the prompt or the reply."""
    body = {"max_tokens": REPLY_TOKENS, "thinking_budget": THINKING_TOKENS, "seed": 0, **body}
    body |= {"stream": True, "stream_options": {"include_usage": True}, "return_token_ids": True}
    message: Json = {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []}
    tokens: list[int] = []
    start, first_token = perf_counter(), 0.0
    with server.http.stream("POST", "/v1/chat/completions", json=body, timeout=None) as response:
        if not response.is_success:
            raise RuntimeError(f"The server refused a request: {response.read().decode()}")
        for line in response.iter_lines():
            if not line.startswith("data: {"):
                continue
            if "error" in (chunk := json.loads(line.removeprefix("data: "))):
                raise RuntimeError(f"A request failed: {chunk['error']}")
            for choice in chunk["choices"]:
                tokens += choice.get("token_ids") or []
                add_delta(message, choice["delta"])
            if tokens and not first_token:
                first_token = perf_counter() - start
            if hang_up == "prompt":
                wait_for(lambda: not gauges(server)["clover_requests_queued"])
            if hang_up == "prompt" or (hang_up and tokens):
                return None
    usage = chunk["usage"]
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    return AgentReply(message, tokens, usage["prompt_tokens"], cached, first_token)


def add_delta(message: Json, delta: Json) -> None:
    for field in ("content", "reasoning_content"):
        message[field] += delta.get(field) or ""
    for call in delta.get("tool_calls") or []:
        if call["index"] == len(message["tool_calls"]):
            message["tool_calls"].append(call)
        else:
            message["tool_calls"][call["index"]]["function"]["arguments"] += call["function"]["arguments"]


def common_length(a: list[int], b: list[int]) -> int:
    return next((n for n, (x, y) in enumerate(zip(a, b, strict=False)) if x != y), min(len(a), len(b)))


def gauges(server: Endpoint) -> dict[str, float]:
    families = text_string_to_metric_families(server.http.get("/metrics").text)
    return {sample.name: sample.value for family in families for sample in family.samples}


class ScriptedAgent:
    """The client: it holds the history, and knows from the tokens alone what each request should find cached."""

    def __init__(self, server: Endpoint, system_tokens: int) -> None:
        self.server, self.rng = server, random.Random(0)
        self.tokens_per_word = len(self.tokenize({"prompt": " ".join(WORDS * 20)})) / (20 * len(WORDS))
        self.history = [self.message("system", system_tokens), self.message("user", 40)]
        self.prompt: list[int] = []  # the last that the server computed whole
        self.reply: list[int] = []  # what it then generated

    def tokenize(self, body: Json) -> list[int]:
        return self.server.http.post("/tokenize", json=body).raise_for_status().json()["tokens"]

    def message(self, role: str, tokens: float) -> Json:
        words = self.rng.choices(WORDS, k=max(round(tokens / self.tokens_per_word), 1))
        return {"role": role, "content": " ".join(words)}

    def body(self, *extra: Json) -> Json:
        return {"messages": [*self.history, *extra], "tools": TOOLS}

    def ask(self, kind: str, body: Json, **fields: Any) -> Turn:
        """A request of the conversation. Its reply counts as old only if it comes back token for token."""
        prompt, seen = self.tokenize(body), self.prompt + self.reply[:-1]
        old = len(seen) if prompt[: len(seen)] == seen else common_length(prompt, self.prompt)
        turn = self.measure(kind, body | fields, old)
        self.prompt, self.reply = prompt, turn.reply.tokens
        return turn

    def measure(self, kind: str, body: Json, old_tokens: int = 0) -> Turn:
        reply = chat(self.server, body)
        assert reply is not None
        wait_for(lambda: not gauges(self.server)["clover_requests_running"])  # its state is then in the cache
        now = gauges(self.server)
        memory = (now[f"clover_{name}_bytes"] for name in ("state_cached", "memory", "memory_peak"))
        return Turn(kind, reply, old_tokens, *memory)

    def cancel(self, during: Literal["prompt", "reply"]) -> None:
        chat(self.server, self.body(), hang_up=during)
        wait_for(lambda: not gauges(self.server)["clover_requests_running"])
        if during == "reply":
            self.prompt, self.reply = self.tokenize(self.body()), []

    def turn(self, number: int, result_tokens: float) -> Iterator[Turn]:
        """A request, with whatever else happens on that turn; then the tool's result or the user's answer."""
        kind, status = "tool loop", []
        if number % 12 == 3:
            kind = "timed out, sent again"
            self.cancel("prompt")
        elif number % 12 == 7:
            kind = "reply interrupted"
            self.cancel("reply")
            self.history.append(self.message("user", 20))
        elif number % 12 == 11:
            kind = "prompt taken back"
            self.cancel("prompt")
            self.history[-1] |= self.message(self.history[-1]["role"], result_tokens)
        elif number % 12 in (4, 5):
            kind, status = "moving status message", [self.message("user", 60)]  # as OpenClaw sends
        elif number % 12 in (9, 10):
            kind = "reasoning dropped"  # as Hermes does
            self.history[-2]["reasoning_content"] = ""

        with ThreadPoolExecutor(1) as pool:
            side = None
            if number % 5 == 1:  # a title, or a helper's question
                aside = [self.message("system", result_tokens / 4), self.message("user", result_tokens / 2)]
                side = pool.submit(self.measure, "side request", {"messages": aside, "temperature": 0.5})
            turn = self.ask(kind, self.body(*status), tool_choice="required" if number % 8 else "auto")
            yield turn
            if side:
                yield side.result()

        self.history.append(turn.reply.message)
        calls = turn.reply.message["tool_calls"]
        results = [
            self.message("tool", result_tokens / len(calls)) | {"tool_call_id": c["id"]} for c in calls
        ]
        self.history += results or [self.message("user", result_tokens)]

    def compact(self) -> Iterator[Turn]:
        """Ask for a summary in both ways that agents do, and go on from it and the last turn.

        One adds a message to the history. The other, Pi's, shares nothing with it and is just as long.
        """
        request = self.message("user", 60)
        yield self.ask("summary of the history", self.body(request), tool_choice="none")
        transcript = "\n".join(message["content"] for message in self.history[1:])
        messages = [self.message("system", 100), {"role": "user", "content": transcript}]
        yield (summary := self.measure("summary of a transcript", {"messages": messages}))
        self.history[1:-2] = [{"role": "user", "content": f"Summary: {summary.reply.message['content']}"}]


def replay(server: Endpoint, turns: int, tokens: int) -> Iterator[Turn]:
    """`turns` turns that grow to `tokens` tokens, a compaction, and a few turns more."""
    agent = ScriptedAgent(server, system_tokens=tokens // 10)
    for number in range(1, turns + 1):
        left = tokens - len(agent.tokenize(agent.body()))
        share = left / max(turns - number, 1) * (agent.rng.uniform(0.2, 1.8) if number < turns - 2 else 1)
        yield from agent.turn(number, share)
    yield from agent.compact()
    for number in range(TURNS_AFTER_COMPACTION):
        yield from agent.turn(number, tokens / turns)


def printed_bytes(log: str, label: str) -> float:
    """The amount after `label` in the server's memory plan."""
    if not (found := re.search(rf"\b{label} ([\d.]+) ([kMG])B", log)):
        raise RuntimeError(f"The server printed no memory plan:\n{log}")
    return float(found[1]) * {"k": 1e3, "M": 1e6, "G": 1e9}[found[2]]


def report(server: Endpoint, turns: Iterable[Turn], idle: float) -> bool:
    """Print each turn as it ends, and then the results. Returns whether both claims hold.

    `idle` is the server's memory before its first request.
    """
    plan, weights = (printed_bytes(server.command.stderr, label) for label in ("Of", "weights take"))
    interpreter = idle - weights
    print(f"{'request':24} prompt  cached  share     new first token s  cache MB  process MB  peak MB")
    done = []
    for turn in turns:
        done.append(turn)
        prompt, cached = turn.reply.prompt_tokens, turn.reply.cached_tokens
        print(
            f"{turn.kind:24}{prompt:7}{cached:8}{cached / prompt:7.1%}{prompt - turn.old_tokens:8}"
            f"{turn.reply.first_token_seconds:14.2f}{turn.prefix_cache / 1e6:10.0f}{turn.memory / 1e6:12.0f}"
            f"{turn.peak / 1e6:9.0f}{'  MISSED' * turn.missed}",
            flush=True,
        )

    follow_ups = [turn for turn in done if turn.old_tokens]
    replies = [turn.reply for turn in follow_ups]
    misses, peak = sum(turn.missed for turn in follow_ups), max(turn.peak for turn in done)
    share = sum(reply.cached_tokens for reply in replies) / sum(reply.prompt_tokens for reply in replies)
    fits = peak - interpreter <= plan
    print(
        f"\n{'FAILED' if misses else 'ok'}: {len(follow_ups) - misses} of {len(follow_ups)} follow-ups restored "
        f"all but their new tokens. {share:.1%} of their tokens were cached, the longest had "
        f"{max(reply.prompt_tokens for reply in replies)}, and the median first token took "
        f"{median(reply.first_token_seconds for reply in replies):.2f} s.\n"
        f"{'ok' if fits else 'FAILED'}: the peak was {(peak - interpreter) / 1e6:.0f} MB of the plan's "
        f"{plan / 1e6:.0f} MB, beside {interpreter / 1e6:.0f} MB for the interpreter and its libraries."
    )
    return fits and not misses


def main(words: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--model", default="demo", help="default: %(default)s")
    parser.add_argument("--turns", type=int, default=64, help="before the compaction (default: %(default)s)")
    parser.add_argument("--tokens", type=int, default=110_000, help="to grow to (default: %(default)s)")
    args, flags = parser.parse_known_args(words)
    with serve("--model", args.model, *flags) as server:
        idle = gauges(server)["clover_memory_bytes"]
        return 0 if report(server, replay(server, args.turns, args.tokens), idle) else 1


if __name__ == "__main__":
    sys.exit(main())
