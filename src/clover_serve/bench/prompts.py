"""The benchmark's prompts. Every conversation opens with a random tag, so that no cache has seen it."""

import json
import random
import secrets

from clover_serve.bench.client import Json

CODE_ONLY = "Reply with Python source and nothing else."
LONG_TASK = (
    "I need a complete module for a least-recently-used cache. Entries expire after a time to live, a lock "
    "makes it safe across threads, and it counts hits, misses and evictions. Comment it generously, then add "
    "a thorough pytest suite. Be exhaustive."
)
SHORT_TASK = "Write a long LRU cache with tests."
QUESTION = "Summarise that code."
FOLLOW_UPS = ("Which function would you test first?", "Name one risk in it.", "Suggest a better name for it.")
TOOL_TASK = "Open setup.cfg and tell me what it configures."
EDIT_TASK = (
    "Open {path}. Then reply with the whole file, with every `limit` renamed to `most`, and nothing else."
)
REWRITE_TASK = (
    "That is a file, with line numbers. Reply with the whole file, without the numbers, "
    "with every `limit` renamed to `most`, and nothing else."
)
TOOL = {
    "type": "function",
    "function": {
        "name": "open_file",
        "description": "Return the text of a file.",
        "parameters": {"type": "object", "properties": {"path": {"type": "string"}}, "required": ["path"]},
    },
}

_NOUNS = ("order", "route", "frame", "batch", "token", "shelf", "event", "layer", "query", "score", "field")
_VERBS = ("merge", "split", "check", "count", "scale", "group", "parse", "store", "match", "trace")
_FUNCTIONS = (
    '''def {verb}_{a}s({a}s, {b}, limit={n}):
    """{Verb} each {a} that belongs to the {b}, up to the limit."""
    kept = [{a} for {a} in {a}s if {a}.{c} == {b}.{c}]
    return sorted(kept, key=lambda {a}: {a}.size)[:limit]
''',
    """def {verb}_{a}_by_{b}({a}, table):
    # A {b} without a {c} counts as {n}.
    for {b} in table.get({a}.name, ()):
        yield {b}.name, getattr({b}, "{c}", {n}) * {a}.weight
""",
    """class {Verb}{A}:
    def __init__(self, {b}, {c}=None):
        if len({b}) > {n}:
            raise ValueError(f"{{{b}!r}} is too long for one {a}")
        self.{b}, self.{c} = {b}, {c} or {{}}
""",
)


def conversation(task: str, characters: int = 0) -> list[Json]:
    """The task, after that many characters of source code."""
    tag = f"{secrets.randbelow(10**6):06}"  # digits cost the same tokens every time
    system = f"{tag}\n{source_code(characters) if characters else CODE_ONLY}"
    return [{"role": "system", "content": system}, {"role": "user", "content": task}]


def edit(characters: int) -> list[Json]:
    """A request to rewrite that much source code, which is shown as an agent's read tool shows it."""
    listing = "".join(f"{n}: {line}\n" for n, line in enumerate(source_code(characters).splitlines(), 1))
    return conversation(f"{listing}\n{REWRITE_TASK}")


def is_edit(reply: str, characters: int) -> bool:
    """Whether most of a reply's lines are those that `edit` asked for."""
    wanted = set(source_code(characters).replace("limit", "most").splitlines())
    lines = [line for line in reply.splitlines() if line.strip()]
    return 2 * sum(line in wanted for line in lines) > len(lines)


def agent_turns(system: Json, stream: int, characters: int) -> tuple[list[Json], list[Json]]:
    """A request for an edit, and the same once the file has been read. The tool call is scripted."""
    path = f"module_{secrets.randbelow(10**6):06}.py"
    asked = [system, {"role": "user", "content": EDIT_TASK.format(path=path)}]
    function = {"name": "open_file", "arguments": json.dumps({"path": path})}
    call = {"id": "call_0001", "type": "function", "function": function}
    return asked, [
        *asked,
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": source_code(characters, seed=1 + stream)},
    ]


def source_code(characters: int, seed: int = 0) -> str:
    """Always the same text, and even in texture, so that its length in tokens follows its characters."""
    rng, text = random.Random(seed), ""
    while len(text) < characters:
        for function in _FUNCTIONS:
            (a, b, c), verb, n = rng.sample(_NOUNS, 3), rng.choice(_VERBS), rng.randrange(100, 1000)
            text += function.format(a=a, b=b, c=c, A=a.title(), verb=verb, Verb=verb.title(), n=n) + "\n\n"
    return text[:characters]


class PromptSizer:
    """Learns from a server's own counts how much source code makes a prompt of a given length."""

    def __init__(self, overhead: int) -> None:
        self.overhead = overhead  # tokens in a prompt that has no source code
        self._characters = self._tokens = 1  # at first, assume the worst: a token for each character

    def characters_for(self, tokens: int) -> int:
        return max(1, round((tokens - self.overhead) * self._characters / self._tokens))

    def learn(self, characters: int, tokens: int) -> None:
        if characters > self._characters and tokens > self.overhead:
            self._characters, self._tokens = characters, tokens - self.overhead
