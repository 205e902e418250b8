"""Play the same agent's work over HTTP to clover-serve and to each peer's llama-server, and time it.

    python benchmarks/make_pack.py OUT --layers 8 --gguf OUT/model.gguf --tokenizer FILE --template FILE
    python -m benchmarks.agent_race OUT --llama-cpp FOLDER --ik-llama-cpp FOLDER

The work has a system prompt of 10K tokens, tool results that grow it to 40K, three sub-agents at once, title
requests, a rewritten last turn, and a pause past the idle unload. Replies have fixed lengths, and the history is
scripted, so every server gets the same requests. Each round starts every server afresh, one after the other.
The pause itself and the start are not timed.
"""

import argparse
import subprocess
import sys
import sysconfig
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import httpx2
from tokenizers import Tokenizer

from benchmarks.rounds import spread
from clover_serve.kernels.cpu import thread_count
from clover_serve.util.machine import chip
from tests.support.serving import free_port, wait_for

OURS = "clover-serve"
IDLE_SECONDS, PAUSE_SECONDS = 5, 13
SYSTEM_TOKENS, RESULT_TOKENS, TURNS = 10_000, 2_500, 12
HELPERS, HELPER_TURNS, HELPER_RESULT_TOKENS = 3, 2, 600
REPLY_TOKENS, TITLE_TOKENS = 64, 16
PARTS = ("first prompt", "tool turns", "sub-agents", "titles", "rewritten turn", "after the pause")
# No tools are declared, as llama-server then refuses `ignore_eos`.
SAMPLING = {"temperature": 0, "presence_penalty": 0, "repeat_penalty": 1, "ignore_eos": True}

Messages = list[dict[str, Any]]


class Step(NamedTuple):
    """Conversations that are sent at once. Each is a list of requests, which are sent in turn."""

    part: str
    conversations: list[list[Messages]]
    reply_tokens: int = REPLY_TOKENS


class Source:
    """Text by the token, from the source of Python's own library. None is given out twice."""

    def __init__(self, tokenizer: Tokenizer, scale: float) -> None:
        files = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-f]*.py"))
        self._tokens = tokenizer.encode("".join(file.read_text() for file in files)[:400_000]).ids
        self._tokenizer, self._scale = tokenizer, scale

    def words(self) -> dict[str, int]:
        """A `logit_bias` towards words. Random weights would write broken UTF-8, which ik_llama.cpp fails on."""
        texts = {token: self._tokenizer.decode([token]) for token in range(1000, 1256)}
        return {str(token): 50 for token, text in texts.items() if text.isascii()}

    def take(self, count: int) -> str:
        count = round(count * self._scale)
        taken, self._tokens = self._tokens[:count], self._tokens[count:]
        return self._tokenizer.decode(taken)


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def tool_turn(number: int, result: str) -> Messages:
    function = {"name": "read", "arguments": f'{{"path": "file{number}.py"}}'}
    call = {"id": f"call{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "", "reasoning_content": "I will read on.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": result},
    ]


def script(source: Source) -> list[Step]:
    system = {"role": "system", "content": source.take(SYSTEM_TOKENS)}
    history = [system, user("Find out why the tests fail, and mend it.")]

    def title() -> Step:
        request = [{"role": "system", "content": "Give this conversation a title."}, user(source.take(200))]
        return Step("titles", [[request]], TITLE_TOKENS)

    def helper(number: int) -> list[Messages]:
        requests = [[system, user(f"Task {number}: review this.\n{source.take(200)}")]]
        for turn in range(HELPER_TURNS):
            requests.append(requests[-1] + tool_turn(turn, source.take(HELPER_RESULT_TOKENS)))
        return requests

    steps = [title(), Step("first prompt", [[history]])]
    for number in range(TURNS):
        history = history + tool_turn(number, source.take(RESULT_TOKENS))
        steps.append(Step("tool turns", [[history]]))
        if number == TURNS // 2:
            steps += [Step("sub-agents", [helper(each) for each in range(HELPERS)]), title()]
    answered = [*history, {"role": "assistant", "content": "The fault was in the parser."}]
    rewritten = [*answered, user("Rather, add a test for it first.")]
    steps += [
        Step("tool turns", [[[*answered, user("Now commit it.")]]]),
        Step("rewritten turn", [[rewritten]]),
    ]
    resumed = [*rewritten, {"role": "assistant", "content": "Done."}, user("What is left to do?")]
    return [*steps, Step("after the pause", [[resumed]])]


def commands(args: argparse.Namespace) -> dict[str, str]:
    """Each server's command line. ik_llama.cpp has no idle unload, so it keeps its cache through the pause."""
    peer = f"llama-server -m {args.pack}/model.gguf -t {thread_count()} -np 4 --jinja -fa on --cache-ram 8192"
    servers = {
        OURS: f"{sys.executable} -m clover_serve {args.pack}/model --drafter none --idle-unload {IDLE_SECONDS}"
    }
    if args.llama_cpp:
        servers["llama.cpp"] = f"{args.llama_cpp}/{peer} -c 98304 -kvu --sleep-idle-seconds {IDLE_SECONDS}"
    if args.ik_llama_cpp:
        servers["ik_llama.cpp"] = f"{args.ik_llama_cpp}/{peer} -c {4 * 49152} -rtr"
    return servers


@contextmanager
def running(command: str) -> Iterator[httpx2.Client]:
    port = free_port()
    with (
        tempfile.TemporaryFile("w+", errors="replace") as log,
        subprocess.Popen([*command.split(), "--port", str(port)], stdout=log, stderr=log) as process,
        httpx2.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False, timeout=None) as http,
    ):

        def ready() -> bool:
            if process.poll() is not None:
                log.seek(0)
                sys.exit(f"{command} ended early:\n{log.read()[-2000:]}")
            with suppress(httpx2.TransportError):
                return http.get("/health").status_code == 200
            return False

        try:
            wait_for(ready, 600)
            yield http
        finally:
            process.kill()


def play(
    http: httpx2.Client, steps: list[Step], words: dict[str, int], pause: float
) -> tuple[dict[str, float], int]:
    """The seconds for each part, and how many of the prompts' tokens the server computed."""

    def converse(requests: list[Messages], reply_tokens: int) -> int:
        computed = 0
        for messages in requests:
            body = {"messages": messages, "max_tokens": reply_tokens, "logit_bias": words, **SAMPLING}
            reply = http.post("/v1/chat/completions", json=body).json()
            if reply.get("usage", {}).get("completion_tokens") != reply_tokens:
                sys.exit(f"A reply was not {reply_tokens} tokens long: {str(reply)[:500]}")
            computed += reply["timings"]["prompt_n"]
        return computed

    seconds, computed = dict.fromkeys(PARTS, 0.0), 0
    for part, conversations, reply_tokens in steps:
        time.sleep(pause if part == "after the pause" else 0)
        start = time.perf_counter()
        with ThreadPoolExecutor() as pool:
            computed += sum(pool.map(converse, conversations, [reply_tokens] * len(conversations)))
        seconds[part] += time.perf_counter() - start
    whole = sum(seconds.values())
    return seconds | {"all but the last": whole - seconds["after the pause"], "whole": whole}, computed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("pack", type=Path, help="the folder that make_pack.py wrote, with model.gguf")
    parser.add_argument("--llama-cpp", type=Path, metavar="FOLDER", help="holds llama.cpp's llama-server")
    parser.add_argument("--ik-llama-cpp", type=Path, metavar="FOLDER", help="holds ik_llama.cpp's")
    parser.add_argument("--rounds", type=int, default=5, help="default: %(default)s")
    parser.add_argument("--scale", type=float, default=1, help="multiplies the lengths of the prompts")
    args = parser.parse_args()
    source = Source(Tokenizer.from_file(str(args.pack / "model" / "tokenizer.json")), args.scale)
    steps = script(source)
    results: defaultdict[str, list[dict[str, float]]] = defaultdict(list)
    print(f"{chip()}, {thread_count()} threads, {args.rounds} rounds")
    for _ in range(args.rounds):
        for name, command in commands(args).items():
            with running(command) as http:
                seconds, computed = play(
                    http, steps, source.words(), PAUSE_SECONDS if "idle" in command else 0
                )
            results[name].append(seconds)
            parts = ", ".join(f"{part} {value:.1f}" for part, value in seconds.items())
            print(f"{name} computed {computed:,} prompt tokens. Seconds: {parts}", flush=True)
    peers = [name for name in results if name != OURS]
    columns = [*results, *(f"{name} / ours" for name in peers)]
    print(f"\n| Seconds | {' | '.join(columns)} |\n|---|{'---|' * len(columns)}")
    for part in results[OURS][0]:
        times = {name: [each[part] for each in rounds] for name, rounds in results.items()}
        ratios = [
            [theirs / ours for ours, theirs in zip(times[OURS], times[name], strict=True)] for name in peers
        ]
        print(f"| {part} | {' | '.join(map(spread, [*times.values(), *ratios]))} |")


if __name__ == "__main__":
    main()
