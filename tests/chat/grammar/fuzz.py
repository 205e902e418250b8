"""Random Lark grammars, GBNF, patterns and schemas, each built and then followed as the engine would.

    python -m tests.chat.grammar.fuzz FIRST_SEED COUNT

Each seed is printed before its turn. A hang or a leak ends the process, and so does any error but a RequestError.
"""

import json
import random
import resource
import signal
import sys

import numpy as np

from clover_serve.chat.conversation import Tool
from clover_serve.chat.formats import GrammarFormat, JsonFormat, RegexFormat
from clover_serve.chat.grammar import probes, reply_grammar
from clover_serve.decoding.sampling.constraints import GrammarMatcher
from clover_serve.util.errors import RequestError
from tests.support.matching import GRAMMARS, STOP, TOKENIZER

SECONDS = 10  # of the processor, for one seed
MEMORY = 2 * 2**30
COUNTS = [0, 1, 2, 3, 70, 5000, 10**6, 2 * 10**9]
KEYWORDS = [
    *(
        "type",
        "enum",
        "const",
        "$ref",
        "anyOf",
        "allOf",
        "oneOf",
        "not",
        "if",
        "then",
        "else",
        "format",
        "pattern",
    ),
    *("properties", "required", "additionalProperties", "patternProperties", "propertyNames", "dependencies"),
    *(
        "items",
        "prefixItems",
        "minItems",
        "maxItems",
        "minProperties",
        "maxProperties",
        "minLength",
        "maxLength",
    ),
    *("minimum", "exclusiveMaximum", "multipleOf", "uniqueItems"),
]
JUNK = [None, True, False, -1, 2, 0.1, 1e308, "", "a", "#", "/\n\ud800", [], {}, [[]], {"a": [1]}]


def expression(chance, atoms, joint, depth=0):
    """Alternatives of repeated atoms and groups, as all three notations write them."""

    def item():
        atom = chance.choice(atoms)
        if depth < 3 and chance.random() < 0.25:
            atom = f"({expression(chance, atoms, joint, depth + 1)})"
        low, high = sorted(chance.choices(COUNTS, [3, 3, 3, 3, 2, 1, 1, 1], k=2))
        return atom + chance.choice([*[""] * 6, *"++*?", f"{{{low},{high}}}", f"{{{high}}}"])

    options = [
        joint.join(item() for _ in range(chance.randint(1, 3))) for _ in range(chance.choice([1, 1, 2]))
    ]
    return "|".join(options)


def pattern(chance):
    edges = ["", "", "^", "$", r"\b", "(?=a)", "(?!.*ab)"]
    body = expression(chance, ["a", "a", "b", "[ab]", ".", r"\n", r"\w", "é", r"\p{L}"], "")
    return chance.choice(edges) + body + chance.choice(edges)


def gbnf(chance):
    names = ["root", "x", "y"]
    atoms = ['"a"', '"ab"', '""', "[ab]", "[^a]", "."]
    rules = [expression(chance, atoms + names[chance.choice([0, at + 1]) :], " ") for at in range(3)]
    return "\n".join(f"{name} ::= {rule}" for name, rule in zip(names, rules, strict=True))


def lark(chance):
    atoms = ['"a"', '"ab"', '""', "/a+/", "/[ab]*/", r"/\n+/", r'"\n"', "/.{3}/"]
    symbols = [*atoms, "A", "B", "x", *chance.sample(["start", "y", "<[65]>"], 1)]
    if chance.random() < 0.1:
        symbols.append(f"%json {json.dumps(schema(chance))}")
    lines = [
        *(f"{name}: {expression(chance, symbols, ' ', 2)}" for name in ("start", "x")),
        f"y[{chance.choice(['lazy', 'suffix=B', 'capture'])}]: {expression(chance, atoms, ' ', 2)}",
        f"A: {expression(chance, [*atoms, 'B', '~B'], chance.choice([' ', ' ', ' & ']), 2)}",
        f"B: {expression(chance, atoms, ' ', 2)}",
        chance.choice(["", "", '%ignore "a"', r"%ignore /\s*/", '%llguidance {"no_forcing": false}']),
    ]
    return "\n".join(lines)


def schema(chance, depth=0):
    def value(keyword):
        if chance.random() < 0.05 or depth > 3:
            return chance.choice(JUNK)
        if keyword[:3] in ("min", "max", "mul", "exc"):
            return chance.choice([*COUNTS, 0.001, 1e300])
        if keyword in ("anyOf", "allOf", "oneOf", "prefixItems"):
            return [schema(chance, depth + 1) for _ in range(chance.randint(1, 4))]
        if keyword in ("properties", "patternProperties", "dependencies"):
            keys = [pattern(chance), "a"] if keyword[1] == "a" else "ab"
            return {key: schema(chance, depth + 1) for key in keys}
        plain = {
            "type": chance.choice(["string", "number", "integer", "array", "object", "object"]),
            "enum": chance.sample(JUNK, 3),
            "const": chance.choice(JUNK),
            "$ref": chance.choice(["#", "#", "#/properties/a", "#/items"]),
            "format": chance.choice(["uri", "date-time", "email"]),
            "pattern": f"^{pattern(chance)}$",
            "required": ["a"],
            "uniqueItems": True,
        }
        return plain[keyword] if keyword in plain else schema(chance, depth + 1)

    return {keyword: value(keyword) for keyword in chance.sample(KEYWORDS, chance.randint(1, 4))}


def request(seed):
    """The arguments of `reply_grammar`."""
    chance = random.Random(seed)
    kind, as_tool, strict = seed % 5, chance.random() < 0.3, chance.random() < 0.3
    if kind < 3:
        wanted = [GrammarFormat, GrammarFormat, RegexFormat][kind]([lark, gbnf, pattern][kind](chance))
        tool = Tool("f", custom=True, input_format=wanted)
    else:
        part = schema(chance) if kind == 3 else {"type": "string", "pattern": f"^{pattern(chance)}$"}
        wanted = JsonFormat(part, strict, best_effort=True)
        tool = Tool("f", None, chance.choice([part, {"properties": {"a": part}, "required": ["a"]}]), strict)
    return (
        {"output_format": None, "tools": [tool], "must_call": True} if as_tool else {"output_format": wanted}
    )


def follow(seed):
    """Whether the seed's request was served."""
    chance = random.Random(seed)
    try:
        built = reply_grammar(TOKENIZER, lambda _: None, thinking=False, **request(seed))
        matcher = GrammarMatcher(built.text, GRAMMARS)
        for _ in range(40):
            if (token := int(chance.choice(np.flatnonzero(matcher.mask())))) == STOP:
                break
            matcher.consume(token)
    except RequestError:
        return False
    return True


if __name__ == "__main__":
    if sys.platform == "linux":  # macOS has no such limit
        resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    probes.MAX_TRIAL_SECONDS = 0.5  # to get through more seeds
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        print(seed, end=" ", flush=True)
        signal.setitimer(signal.ITIMER_PROF, SECONDS)
        print("served" if follow(seed) else "refused")
