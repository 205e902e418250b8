"""The demo model's accuracy and tokens per cycle in each mode, on problems that were kept out of its training.

    python -m benchmarks.demo_accuracy

A reply is right only if its reasoning, text and tool call are all exactly right. Nothing here is a time.
"""

import argparse
import json
from dataclasses import dataclass, replace
from pathlib import Path
from queue import SimpleQueue
from random import Random
from typing import Any

from clover_serve.chat.conversation import Message, ToolCall
from clover_serve.chat.deltas import Arguments, CallStart, Content, Reasoning
from clover_serve.chat.parser import ChatParser
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Detokenizer, Tokenizer
from clover_serve.core import EngineOptions, Event, Failed, Request, SamplingParams, Timings, Tokens
from clover_serve.engine import Engine
from clover_serve.store.names import DEMO
from tools.demo import tasks

MODES: dict[str, dict[str, Any]] = {
    "causal": {"decode": "causal"},
    "dflash": {"decode": "dflash", "draft_width": 8},
    "spec": {"decode": "spec", "draft_width": 8},
    "diffusion": {"decode": "diffusion"},
}
SETTINGS = ("alone", "chat", "agent")
"""What comes before the request: nothing; three earlier turns; or twelve tools and a prompt of 5,000 tokens."""


@dataclass(frozen=True)
class Answer:
    """The assistant's parsed message, and the engine's timings for it."""

    message: Message
    timings: Timings


class Chat:
    """Chat requests on an engine, with no HTTP between."""

    def __init__(self, model: Path, drafter: Path | None) -> None:
        self.tokenizer = Tokenizer.load(model)
        self.template = ChatTemplate((model / "chat_template.jinja").read_text(), self.tokenizer)
        self.engine = Engine(EngineOptions(model, drafter))
        self.engine.start()

    def answer(self, exchange: tasks.Exchange, **settings: Any) -> Answer:
        prompt = self.template.encode(exchange.conversation)
        events: SimpleQueue[Event] = SimpleQueue()
        self.engine.submit(
            Request(prompt.tokens, SamplingParams(**settings), thinking_off=not prompt.thinking), events.put
        )
        text, detokenizer = "", Detokenizer(self.tokenizer)
        while not isinstance(event := events.get(), Failed):
            if not isinstance(event, Tokens):
                continue
            text += "".join(map(detokenizer.add, event.ids))
            if event.finish:
                parser = ChatParser(thinking=prompt.thinking, tools=exchange.tools)
                return Answer(as_message(parser.add(text) + parser.finish(cut=False)), event.timings)
        raise RuntimeError(event.message)


def as_message(deltas: list[Any]) -> Message:
    def joined(kind: type) -> str:
        return "".join(delta.text for delta in deltas if isinstance(delta, kind))

    try:
        arguments = json.loads(joined(Arguments))
    except ValueError:
        arguments = {}
    calls = tuple(ToolCall(delta.name, arguments) for delta in deltas if isinstance(delta, CallStart))
    return Message("assistant", joined(Content), joined(Reasoning), calls)


def unseen(task: str, count: int, setting: str = "alone", seed: int = 1) -> list[tasks.Exchange]:
    """`count` different problems. A quarter have thinking off."""
    rng = Random(f"{task} {seed}")
    found: dict[str, tasks.Exchange] = {}
    while len(found) < count:
        exchange = tasks.draw(rng, {task: 1}, unseen=True, context=0)
        found[exchange.problem] = exchange
    return [placed(exchange, setting, rng) for exchange in found.values()]


def placed(exchange: tasks.Exchange, setting: str, rng: Random) -> tasks.Exchange:
    if setting == "chat":
        chatty = dict.fromkeys(("identity", "sort", "reverse", "add", "replace", "other"), 1)
        earlier = [tasks.draw(rng, chatty, context=0) for _ in range(3)]
        turns = [message for turn in earlier for message in (*turn.messages, turn.reply)]
        return replace(exchange, messages=(*turns, *exchange.messages))
    if setting == "agent":
        system = Message("system", "\n".join(tasks.chatter(rng, 50) for _ in range(100)))
        tools = (*exchange.tools, *(tasks.any_tool(rng) for _ in range(12)))[:12]
        return replace(exchange, messages=(system, *exchange.messages), tools=tools)
    return exchange


def cell(graded: list[tuple[bool, Timings]], mode: str) -> str:
    # Outside diffusion, the first token comes from the prompt's pass and not from a cycle.
    tokens = sum(timings.predicted_n - (mode != "diffusion") for _, timings in graded)
    cycles = sum(timings.cycles for _, timings in graded)
    return f"{sum(right for right, _ in graded) / len(graded):.1%}, {tokens / cycles:.2f}"


def column(chat: Chat, mode: str, problems: dict[str, list[tasks.Exchange]]) -> list[str]:
    """A cell for each task, and one for all. Each mode has its own engine, so that none meets another's cache."""
    graded: dict[str, list[tuple[bool, Timings]]] = {task: [] for task in problems}
    for task, exchanges in problems.items():
        for exchange in exchanges:
            answer = chat.answer(exchange, **MODES[mode])
            graded[task].append((answer.message == exchange.reply, answer.timings))
    chat.engine.close()
    everything = [result for results in graded.values() for result in results]
    return [cell(results, mode) for results in (*graded.values(), everything)]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", type=Path, default=DEMO / "model")
    parser.add_argument("--drafter", type=Path, default=DEMO / "drafter")
    parser.add_argument("--modes", nargs="+", choices=MODES, default=list(MODES))
    parser.add_argument("--setting", choices=SETTINGS, default="alone")
    parser.add_argument("--count", type=int, default=50, help="problems for each task, up to 100")
    args = parser.parse_args()

    problems = {task: unseen(task, min(args.count, 100), args.setting) for task in tasks.TASKS}
    columns = [
        column(Chat(args.model, args.drafter if mode == "dflash" else None), mode, problems)
        for mode in args.modes
    ]
    print("| Right, tokens per cycle |", " | ".join(args.modes), "|\n" + "|---" * (len(args.modes) + 1) + "|")
    for row in zip([*problems, "all"], *columns, strict=True):
        print("|", " | ".join(row), "|")


if __name__ == "__main__":
    main()
