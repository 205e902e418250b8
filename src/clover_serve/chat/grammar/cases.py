"""Reads a simplified schema as plain cases, from which the rules of JSON and of a call's parameters are written."""

from collections.abc import Callable, Collection
from functools import cache

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.leniency import Leniency
from clover_serve.chat.grammar.logic import SchemaLogic, kinds_of
from clover_serve.chat.grammar.patterns import search
from clover_serve.chat.grammar.probes import grammar_error
from clover_serve.chat.grammar.schemas import Schema, SchemaError
from clover_serve.chat.grammar.trials import DEAD_END, NO_TEXT, derives

Case = list[JsonObject]
"""One way to fit a schema: the parts that must all hold, whose own combinators are already accounted for."""

_LARGEST_NUMBER = 2**53 - 1


class CaseReader:
    """The reader of one simplified schema, whose references all point into `definitions`."""

    def __init__(self, definitions: dict[str, Schema], leniency: Leniency) -> None:
        self.leniency = leniency
        self.conjuncts = SchemaLogic(definitions).conjuncts
        self._grammar_error = cache(grammar_error)

    def cases(self, schemas: list[Schema], most: int, path: str) -> list[Case] | None:
        """The schemas with every `anyOf` multiplied out. None, with `anyOf` loosened, if that gives over `most`."""
        cases: list[Case] = []
        waiting: list[tuple[list[Schema], frozenset[int]]] = [(schemas, frozenset())]
        for _ in range(8 * most):
            if not waiting or len(cases) > most:
                break
            self.leniency.check_time()
            chosen, decided = waiting.pop()
            parts = self.conjuncts(chosen)
            if not kinds_of(parts):
                continue
            if choice := next((part for part in parts if "anyOf" in part and id(part) not in decided), None):
                waiting += [([*chosen, option], decided | {id(choice)}) for option in choice["anyOf"][::-1]]
            else:
                cases.append(parts)
        if waiting or len(cases) > most:
            self.leniency.loosen("anyOf", path, f"it has over {most} cases")
            return None
        return cases

    def error(self, body: str, *, walk: bool = True) -> str | None:
        """Why a terminal or a `%json` rule cannot be used. The `walk` tells if a pattern is slow."""
        self.leniency.check_time()
        grammar = f"start: {body}" if body.startswith("%") else f"start: T\nT: {body}"
        error = self._grammar_error(grammar) if walk else self._grammar_error(grammar, 1)
        return NO_TEXT if error == DEAD_END else error

    def limits_error(self, limits: list[JsonObject], write: Callable[[list[JsonObject]], str]) -> str | None:
        """Why what `write` makes of these keywords cannot be used."""
        try:
            return self.error(write(limits), walk=any("pattern" in limit for limit in limits))
        except SchemaError as error:
            return str(error)

    def enforceable(
        self, limits: list[JsonObject], write: Callable[[list[JsonObject]], str], path: str
    ) -> str | None:
        """What `write` makes of as many of these keywords as llguidance can match. None if no value fits them."""
        if not (error := self.limits_error(limits, write)):
            return write(limits)
        kept: list[JsonObject] = []
        for limit in limits if error != NO_TEXT else ():
            [(keyword, value)] = limit.items()
            error = self.limits_error([*kept, limit], write)
            if error and self.leniency.strict and _is_vast(keyword, value):
                limit = {keyword: _LARGEST_NUMBER if value > 0 else -_LARGEST_NUMBER}
                error = self.limits_error([*kept, limit], write)
            if error == NO_TEXT:
                break
            if error:
                self.leniency.loosen(keyword, path, error)
            else:
                kept.append(limit)
        return None if error == NO_TEXT else write(kept)

    def key_patterns(self, case: Case, path: str) -> dict[str, str] | None:
        """The terminal of each pattern in `patternProperties`. None, with that loosened, if one cannot be matched."""
        patterns = dict.fromkeys(pattern for part in case for pattern in part.get("patternProperties", ()))
        for pattern in patterns:
            if error := self.limits_error(
                [{"pattern": pattern}], lambda limits: search(limits[0]["pattern"])
            ):
                self.leniency.loosen("patternProperties", path, error)
                return None
        return {pattern: search(pattern) for pattern in patterns}

    def named(self, case: Case, path: str) -> dict[str, list[Schema]]:
        """The keys that an object names, in the schema's order, each with the schemas of its value."""
        patterns = self.key_patterns(case, path)
        found = {}
        for key in dict.fromkeys(
            [*(key for part in case for key in part.get("properties", ())), *required(case)]
        ):
            matched = patterns and [one for one in patterns if self._matches(patterns[one], key)]
            found[key] = demands(case, key, matched)
        return found

    def _matches(self, terminal: str, text: str) -> bool:
        self.leniency.check_time()
        return derives(f"start: T\nT: {terminal}", text)


def required(case: Case) -> list[str]:
    return list(dict.fromkeys(key for part in case for key in part.get("required", ())))


def bounds(case: Case, counted: str) -> tuple[int, int | None]:
    """The least and the most of `Items` or `Properties`."""
    least = max((part.get(f"min{counted}", 0) for part in case), default=0)
    return least, min((part[f"max{counted}"] for part in case if f"max{counted}" in part), default=None)


def limits_of(case: Case, keywords: tuple[str, ...]) -> list[JsonObject]:
    """Each use of these keywords, as a schema of its own."""
    return [{keyword: part[keyword]} for keyword in keywords for part in case if keyword in part]


def demands(case: Case, key: str | None, matched: Collection[str] | None) -> list[Schema]:
    """The schemas of the value under a key that matches these patterns. None: it is not known which it matches."""
    found: list[Schema] = []
    for part in case:
        patterns = part.get("patternProperties", {})
        own = [part["properties"][key]] if key in part.get("properties", ()) else []
        own += [schema for pattern, schema in patterns.items() if pattern in (matched or ())]
        if own or not (patterns and matched is None):
            found += own or [part.get("additionalProperties", True)]
    return found


def _is_vast(keyword: str, value: object) -> bool:
    """Whether a bound only stands for "no limit", as the largest double does. A strict schema is narrowed instead."""
    if not (keyword.endswith("imum") and isinstance(value, int | float)):
        return False
    return value > _LARGEST_NUMBER if "ax" in keyword else value < -_LARGEST_NUMBER
