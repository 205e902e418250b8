"""Shows `tune-drafter` on the demo model, from a drafter that was trained for other tasks.

    python -m benchmarks.demo_tuning FOLDER

The first drafter learns only sums and the toy's fixed replies. `clover-serve tune-drafter` then gets prompts for
every task. Both drafters stay in FOLDER, and are measured on problems that neither they nor the model have seen.
"""

import argparse
import json
import os
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from random import Random
from typing import Any

from benchmarks.demo_accuracy import MODES, Chat, unseen
from clover_serve.chat.conversation import Message
from clover_serve.store.names import DEMO
from clover_serve.store.tuned import tuned_drafter
from tools.demo import tasks
from tools.demo.drafter import MIX, fit_drafter

OTHER_MIX = {"add": 3, "identity": 1, "other": 1}


def as_sent(message: Message) -> dict[str, Any]:
    functions = [{"name": call.name, "arguments": json.dumps(call.arguments)} for call in message.tool_calls]
    calls = {"tool_calls": [{"type": "function", "function": function} for function in functions]}
    return {"role": message.role, "content": message.content} | (calls if functions else {})


def write_prompts(path: Path, count: int) -> None:
    rng = Random(2)
    with path.open("w") as file:
        for exchange in (tasks.draw(rng, MIX, context=0) for _ in range(count)):
            tools = [{"type": "function", "function": asdict(tool)} for tool in exchange.tools]
            print(json.dumps({"messages": list(map(as_sent, exchange.messages)), "tools": tools}), file=file)


def measure(model: Path, drafter: Path) -> tuple[float, list[Message]]:
    """Tokens per cycle, and the replies."""
    chat = Chat(model, drafter)
    answers = [
        chat.answer(exchange, **MODES["dflash"]) for task in tasks.TASKS for exchange in unseen(task, 15)
    ]
    chat.engine.close()
    tokens = sum(answer.timings.predicted_n - 1 for answer in answers)
    return tokens / sum(answer.timings.cycles for answer in answers), [answer.message for answer in answers]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", type=Path, default=DEMO / "model")
    parser.add_argument("--prompts", type=int, default=200, help="for each of the two trainings")
    args = parser.parse_args()

    base, data = args.folder / "drafter", args.folder / "prompts.jsonl"
    os.environ["CLOVER_HOME"] = str(args.folder / "home")
    if not base.exists():
        fit_drafter(args.model, base, OTHER_MIX, args.prompts, epochs=2, seed=1)
    write_prompts(data, args.prompts)
    flags = ["--model", args.model, "--drafter", base, "--data", data]
    subprocess.run([sys.executable, "-m", "clover_serve", "tune-drafter", *flags], check=True)

    before, replies = measure(args.model, base)
    after, later_replies = measure(args.model, tuned_drafter(args.model, base) or base)
    changed = sum(a != b for a, b in zip(replies, later_replies, strict=True))
    print(
        f"On {len(replies)} unseen problems: {before:.2f} tokens per cycle before, {after:.2f} after", end=" "
    )
    print(f"({after / before - 1:+.1%}). {changed} replies changed.")


if __name__ == "__main__":
    main()
