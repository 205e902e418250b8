"""What the toy is taught: each task draws a request and the right reply to it."""

import json
import re
import string
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from random import Random

from clover_serve.chat.conversation import Conversation, Message, Tool, ToolCall
from . import words

IDENTITY = "I am a toy model with the architecture of Clover. I come with clover-serve, to show how it works."
MENU = """I am a toy, and can only do things like these:
- Who are you?
- Sort: pear, fig, apple
- Reverse: red green blue
- Add 128 and 367
- Replace cat with dog: the cat sat on the mat
- What is the weather in Paris? (with a tool)"""

ASKS = {
    "identity": "who are you|what are you|who r u|what is your name|what's your name|what model are you"
    "|which model are you|introduce yourself|tell me about yourself|who am I talking to|who is this"
    "|tell me who you are|are you Clover",
    "sort": "sort: {}|sort {}|sort these words: {}|sort the words {}|sort the words: {}|sort these: {}"
    "|sort alphabetically: {}|sort these words alphabetically: {}|sort {} alphabetically|alphabetize {}"
    "|put these in alphabetical order: {}|sort this list: {}|sort the following words: {}",
    "reverse": "reverse: {}|reverse {}|reverse these words: {}|reverse the words {}|reverse the words: {}"
    "|reverse this list: {}|reverse the order of these words: {}|say these backwards: {}"
    "|reverse the following words: {}",
    "add": "add {} and {}|add {} and {}|add {} to {}|add {} + {}|what is {} + {}|what is {}+{}|what's {} + {}"
    "|what is {} plus {}|{} + {}|{}+{}|{} plus {}|{} + {} =|{}+{}=|calculate {} + {}|what is the sum of {} and {}",
    "replace": "replace {} with {}: {}|replace {} with {}: {}|replace {} with {} in: {}|change {} to {}: {}"
    '|replace "{}" with "{}": {}|replace {} with {} in this text: {}|replace the word {} with {}: {}'
    "|replace '{}' with '{}' in: {}|replace {} with {}:\n{}|replace {} by {}: {}",
    "tool": "what is the weather in {}|what's the weather in {}|weather in {}|how is the weather in {}"
    "|what is the weather like in {}|what's the weather like in {} today|get the weather for {}"
    "|what time is it in {}|look up {}|use the tool to look up {}|call the tool with {}",
    "other": "hello|hi|hey there|help|thanks|thank you|test|what can you do|how are you|tell me a joke"
    "|write a poem about {}|write a story about the {}|what is the capital of {}|what is {}|who is {}|who was {}"
    "|explain {}|why is the {} {}|how do I {} a {}|write a python function to {} a {}|translate {} to french"
    "|say {}|tell me about {}|what are {}|are you {}|how many {} are in {}|where are you|what is your {}",
}
THOUGHTS = {
    "identity": "Introducing.",
    "sort": "Sorting.",
    "reverse": "Reversing.",
    "replace": "Replacing.",
    "call": "Calling.",
    "result": "Reading.",
    "other": "Unknown.",
}
PHRASES = "Sorted Reversed Replaced The sum is carry says system user assistant times minus"
"""The other words that requests and replies use."""

MOST_DIGITS = 3
HELD_OUT = 8
"""One problem in this many is never trained on."""


@dataclass(frozen=True)
class Exchange:
    """A request, and the right reply to it."""

    task: str
    problem: str  # what makes it the problem that it is, whatever the wording
    messages: tuple[Message, ...]
    reply: Message
    tools: tuple[Tool, ...] = ()
    thinking: bool = True

    @property
    def unseen(self) -> bool:
        return zlib.crc32(self.problem.encode()) % HELD_OUT == 0

    @property
    def conversation(self) -> Conversation:
        return Conversation(self.messages, self.tools, {"enable_thinking": self.thinking})


def ask(rng: Random, task: str, *parts: object, endings: tuple[str, ...] = ("", "", ".", "?")) -> str:
    """A request as someone might type it."""
    text = rng.choice(ASKS[task].split("|")).format(*parts)
    text = rng.choice([""] * 16 + ["please ", "can you ", "hi, ", "hello! ", "now "]) + text
    text = text[0].upper() + text[1:] if rng.random() < 0.65 else text
    return text + rng.choice(endings)


def exchange(task: str, problem: object, request: str, answer: str, thought: str = "") -> Exchange:
    reply = Message("assistant", answer, thought or THOUGHTS[task])
    return Exchange(task, f"{task} {problem}", (Message("user", request),), reply)


def made_up(rng: Random) -> str:
    """A word that the toy does not know, and so reads letter by letter."""
    while True:
        letters = rng.choices(string.ascii_lowercase + "aaeeeiioonrstl", k=rng.randint(3, 7))
        if (word := "".join(letters)) not in KNOWN:
            return word


def any_word(rng: Random) -> str:
    kind = rng.random()
    if kind < 0.03:
        return chr(rng.choice([rng.randrange(0xA1, 0x500), rng.randrange(0x4E00, 0x9FFF), 0x1F600]))
    if kind < 0.12:
        return rng.choice([str(rng.randrange(200)), rng.choice(string.punctuation), "\n", "\n\n"])
    word = made_up(rng) if kind < 0.35 else rng.choice(words.FILLER if kind < 0.8 else KNOWN_LIST)
    return rng.choice([word] * 12 + [word.capitalize(), word + ".", word + ",", word.upper()])


def chatter(rng: Random, most: int) -> str:
    return " ".join(any_word(rng) for _ in range(rng.randint(1, most)))


def as_list(rng: Random, items: list[str]) -> str:
    if rng.random() < 0.08:
        items = [item.capitalize() for item in items]
    if rng.random() < 0.08:
        return ", ".join(items[:-1]) + " and " + items[-1]
    return rng.choice([", "] * 6 + [" "] * 4 + [","]).join(items)


def identity(rng: Random) -> Exchange:
    request = ask(rng, "identity", endings=("", "?", "?", "?", ".", "!", "??", " ?"))
    return exchange("identity", request, request, IDENTITY)


def sort(rng: Random) -> Exchange:
    # Neighbours in the alphabet are the hard case, and chance alone seldom gives them.
    first = rng.randrange(-6, len(words.SORTABLE) - 6)
    pool = words.SORTABLE[max(first, 0) : first + 12] if rng.random() < 0.2 else words.SORTABLE
    items = rng.sample(pool, rng.randint(2, 6))
    answer = "Sorted: " + ", ".join(sorted(items))
    return exchange("sort", sorted(items), ask(rng, "sort", as_list(rng, items)), answer)


def reverse(rng: Random) -> Exchange:
    pool = rng.choice([words.SORTABLE, [word for word in words.PLAIN if word not in ("the", "and")]])
    items = rng.sample(pool, rng.randint(2, 6))
    answer = "Reversed: " + ", ".join(reversed(items))
    return exchange("reverse", items, ask(rng, "reverse", as_list(rng, items)), answer)


def reverse_phrase(rng: Random) -> Exchange:
    """Here "the" may belong to the list, or to the request."""
    items = [word for word in dict.fromkeys(sentence(rng)) if word in words.PLAIN and word != "and"]
    items = items[: rng.randint(3, 6)]
    if len(items) < 2:
        return reverse_phrase(rng)
    answer = "Reversed: " + ", ".join(reversed(items))
    return exchange("reverse", items, ask(rng, "reverse", " ".join(items)), answer)


def add(rng: Random) -> Exchange:
    a, b = (rng.randrange(10 ** rng.choice([1, 2, 2, MOST_DIGITS, MOST_DIGITS])) for _ in range(2))
    columns, carry = [], 0
    for x, y in zip_longest(reversed(str(a)), reversed(str(b)), fillvalue="0"):
        terms = f"{x} + {y} + {carry}"
        carry, digit = divmod(int(x) + int(y) + carry, 10)
        columns.append(f"{terms} = {digit} carry {carry}")
    return exchange("add", (a, b), ask(rng, "add", a, b), f"The sum is {a + b}.", "\n".join(columns))


def sentence(rng: Random) -> list[str]:
    def noun_phrase() -> list[str]:
        quality = [rng.choice(words.QUALITIES + words.COLORS)] * (rng.random() < 0.4)
        noun = made_up(rng) if rng.random() < 0.06 else rng.choice(words.SORTABLE + words.THINGS)
        return [rng.choice(["the", "the", "the", "a", "my"]), *quality, noun]

    if rng.random() < 0.4:
        return rng.choices(words.PLAIN + words.FILLER, k=rng.randint(3, 10))
    placing = [rng.choice(words.PLACINGS)] * (rng.random() < 0.7)
    more = ["and", *noun_phrase(), rng.choice(words.VERBS)] * (rng.random() < 0.15)
    return [*noun_phrase(), rng.choice(words.VERBS), *placing, *noun_phrase(), *more]


def replace_word(rng: Random) -> Exchange:
    passage = sentence(rng)
    if rng.random() < 0.3:
        passage[0] = passage[0].capitalize()
    known = [word for word in passage if word in words.PLAIN and word not in ("the", "a", "and")]
    if not known or (passage[0].lower() in known and passage[0] not in known):
        return replace_word(rng)
    old, new, stop = rng.choice(known), rng.choice(words.PLAIN), rng.choice(["", "."])
    before = " ".join(passage) + stop
    after = " ".join(new if word == old else word for word in passage) + stop
    request = ask(rng, "replace", old, new, before, endings=("",))
    return exchange("replace", (old, new, passage), request, f"Replaced: {after}")


def any_tool(rng: Random) -> Tool:
    parts = [made_up(rng) if rng.random() < 0.15 else rng.choice(words.NAME_PARTS + KNOWN_LIST[::9])]
    parts += rng.sample([*words.NAME_PARTS, *words.KEYS, "time", made_up(rng)], rng.choice([0, 1, 1, 1, 2]))
    if rng.random() < 0.15:
        parts = rng.choice([["get", "weather"], ["get", "current", "weather"]])
    camel = parts[0] + "".join(part.capitalize() for part in parts[1:])
    name = rng.choice(["_".join(parts)] * 6 + [camel, camel[0].upper() + camel[1:]])
    key = rng.choice([*words.KEYS * 2, made_up(rng), rng.choice(words.FILLER), "city_name"])
    schema = {"type": "object", "properties": {key: {"type": "string"}}, "required": [key]}
    return Tool(name, "Looks something up.", schema)


def any_place(rng: Random) -> str:
    city, other = rng.choice(words.CITIES), made_up(rng).capitalize()
    return rng.choice([city] * 6 + [city.lower(), other, other, f"{rng.choice(['New', 'San'])} {other}"])


def call(rng: Random) -> Exchange:
    tools = tuple(any_tool(rng) for _ in range(rng.choice([1, 1, 1, 1, 2, 3])))
    place, tool = any_place(rng), tools[0]
    calls = (ToolCall(tool.name, {(tool.parameters or {})["required"][0]: place}),)
    request = Message("user", ask(rng, "tool", place))
    return Exchange(
        "call", f"call {calls}", (request,), Message("assistant", "", THOUGHTS["call"], calls), tools
    )


def result(rng: Random) -> Exchange:
    degrees, sky = rng.randint(-9, 99), rng.choice(words.REPORT_WORDS[:6])
    fields = [
        (rng.choice(words.REPORT_WORDS[6:] + words.KEYS), value) for value in (degrees, sky, any_place(rng))
    ]
    report = rng.choice(
        [
            f"{sky.capitalize()}, {degrees}{rng.choice(['C', ' C', '°C', '°F', ' degrees'])}",
            f"{degrees} degrees and {sky}",
            f"It is {sky} in {any_place(rng)}.",
            json.dumps(
                dict(rng.sample(fields, rng.randint(1, 2))), separators=rng.choice([None, (",", ":")])
            ),
            " ".join(chatter(rng, 5).split()) or str(degrees),
        ]
    )
    called = call(rng)
    messages = (*called.messages, called.reply, Message("tool", report))
    reply = Message("assistant", f"The tool says: {report}", THOUGHTS["result"])
    return Exchange("result", f"result {report}", messages, reply, called.tools)


def other(rng: Random) -> Exchange:
    """Anything else, and requests that only look like a task."""
    a, b, big = rng.randrange(1000), rng.randrange(100), rng.randrange(10**MOST_DIGITS, 10**6)
    strange = [made_up(rng), *rng.choices([made_up(rng), *words.SORTABLE[::8]], k=rng.randint(1, 3))]
    rng.shuffle(strange)
    near_misses = [
        ask(rng, rng.choice(["sort", "reverse"]), as_list(rng, strange)),
        ask(rng, "sort", as_list(rng, rng.sample([*words.THINGS, *words.COUNTING, *string.digits], 3))),
        ask(rng, "add", *rng.sample([big, rng.choice([a, big // 2])], 2)),
        rng.choice(["What is ", "what is ", ""])
        + f"{a}{rng.choice([' - ', ' * ', '*', '/', ' times ', '-'])}{b}",
        ask(rng, "replace", *strange[:2], " ".join(sentence(rng)[:3])),
    ]
    if rng.random() < 0.08:  # with no tool to call
        request = ask(rng, "tool", any_place(rng))
        return replace(exchange("other", request, request, MENU), task="toolless")
    everyday = ask(rng, "other", any_word(rng), any_word(rng))
    request = rng.choice(
        [everyday, everyday, chatter(rng, 12), rng.choice(near_misses), rng.choice(near_misses)]
    )
    return exchange("other", request, request, MENU)


TASKS: dict[str, Callable[[Random], Exchange]] = {
    "identity": identity,
    "sort": sort,
    "reverse": reverse,
    "add": add,
    "replace": replace_word,
    "call": call,
    "result": result,
    "other": other,
}
TAUGHT = TASKS | {"reverse_phrase": reverse_phrase}
"""With a harder form of one task, which is taught last."""


def draw(rng: Random, mix: Mapping[str, float], unseen: bool = False, context: float = 0.3) -> Exchange:
    """One exchange. With chance `context` it follows a system prompt, tools or earlier turns."""
    [task] = rng.choices(list(mix), list(mix.values()))
    while (drawn := TAUGHT[task](rng)).unseen != unseen:
        pass
    if rng.random() < context:
        drawn = with_context(rng, drawn)
    drawn = replace(drawn, task=task)
    return drawn if rng.random() < 0.75 else without_thinking(drawn)


def with_context(rng: Random, drawn: Exchange) -> Exchange:
    before: list[Message] = []
    system = rng.random() < 0.4
    if system:
        before.append(
            Message("system", rng.choice(["You are a helpful assistant.", *[chatter(rng, 14)] * 3]))
        )
    tools = drawn.tools
    for _ in range(rng.choice([0] * 5 + [1] if system else [1] * 7 + [2])):
        task = drawn.task if drawn.task in TASKS and rng.random() < 0.4 else rng.choice(list(TASKS))
        while (earlier := TASKS[task](rng)).unseen:
            pass
        reply = replace(
            earlier.reply, content=rng.choice(earlier.reply.content.split("\n"))
        )  # the menu is long
        before += [*earlier.messages, reply if rng.random() < 0.5 else replace(reply, reasoning="")]
    if not tools and drawn.task != "toolless" and rng.random() < 0.25:
        tools = tuple(any_tool(rng) for _ in range(rng.randint(1, 2)))
    return replace(drawn, messages=(*before, *drawn.messages), tools=tools)


def without_thinking(drawn: Exchange) -> Exchange:
    """The toy cannot add in its head, so the columns move into the answer."""
    reply = drawn.reply
    content = f"{reply.reasoning}\n{reply.content}" if drawn.task == "add" else reply.content
    return replace(drawn, reply=replace(reply, content=content, reasoning=""), thinking=False)


def known_words() -> list[str]:
    lists = [words.PLAIN, words.CITIES, words.FILLER, words.NAME_PARTS, words.KEYS, words.REPORT_WORDS]
    text = " ".join(
        [*map(" ".join, lists), *ASKS.values(), *THOUGHTS.values(), IDENTITY, MENU, PHRASES, "now"]
    )
    return sorted(set(re.findall("[a-z]{2,}", text.lower())))


KNOWN_LIST = known_words()
KNOWN = frozenset(KNOWN_LIST)
