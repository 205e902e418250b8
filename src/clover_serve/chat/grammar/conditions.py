"""Says `oneOf`, `not`, `if`, dependencies and `propertyNames` in the keywords that a grammar has."""

from collections.abc import Iterator
from itertools import combinations
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.leniency import INEXACT, Leniency
from clover_serve.chat.grammar.logic import SchemaLogic, UndecidedError, any_of, kinds_of
from clover_serve.chat.grammar.schemas import Schema

DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
CONDITIONS = ("oneOf", "not", "if", *DEPENDENCIES)
_MAX_CASES = 64  # that the conditions of one part may multiply to
NO_GRAMMAR = "a grammar cannot express it"
_TANGLED = "its cases cannot be told apart, or are too many"


class ConditionRewriter:
    """The second pass of simplifying a schema, once all its `definitions` are there. It changes parts in place."""

    def __init__(self, definitions: dict[str, Schema], leniency: Leniency) -> None:
        self._logic, self._leniency = SchemaLogic(definitions), leniency

    def rewrite(self, part: JsonObject, path: str) -> None:
        self._rewrite_names(part, path)
        self._rewrite_conditions(part, path)

    def _rewrite_names(self, part: JsonObject, path: str) -> None:
        """`propertyNames` becomes the properties that it lists, or a pattern for them."""
        if "propertyNames" not in part:
            return None
        rules = self._logic.conjuncts([part.pop("propertyNames")])
        limits = [
            (key, value) for rule in rules for key, value in rule.items() if key not in ("$ref", "allOf")
        ]
        limits = [(key, value) for key, value in limits if key != "type" or "string" not in value]
        found = {key: value for key, value in limits if key != INEXACT}
        if len(found) < len(limits):
            part[INEXACT] = True
        names: JsonObject
        if len(found) < sum(key != INEXACT for key, _ in limits):
            return self._leniency.drop(part, "propertyNames", path, NO_GRAMMAR)
        if not found:
            return None
        if found.keys() == {"enum"}:
            names = {"properties": {name: True for name in found["enum"] if isinstance(name, str)}}
        elif found.keys() == {"pattern"}:
            names = {"patternProperties": {found["pattern"]: True}}
        elif found.keys() <= {"minLength", "maxLength"}:
            pattern = rf"^[\s\S]{{{found.get('minLength', 0)},{found.get('maxLength', '')}}}$"
            names = {"patternProperties": {pattern: True}}
        else:
            return self._leniency.drop(part, "propertyNames", path, NO_GRAMMAR)
        return demand(part, names | {"additionalProperties": False})

    def _rewrite_conditions(self, part: JsonObject, path: str) -> None:
        """Each condition becomes a choice among cases. llguidance multiplies them out, so they are counted."""
        total = 1
        for keyword in CONDITIONS:
            if keyword not in part:
                continue
            value = part.pop(keyword)
            try:
                demands = list(self._cases(keyword, value, part))
                for case in demands if keyword != "oneOf" else ():
                    if (total := total * _count_cases(case)) > _MAX_CASES:
                        raise UndecidedError
            except UndecidedError:
                self._leniency.drop(part, keyword, path, _TANGLED)
                demands = [any_of(value)] if keyword == "oneOf" else []
            for case in demands:
                demand(part, case)

    def _cases(self, keyword: str, value: Any, part: JsonObject) -> Iterator[Schema]:
        if keyword == "oneOf":
            yield self._exclusive(value, part)
        elif keyword == "not":
            if not self._logic.contradict([part, value]):
                yield self._logic.negation(value)
        elif keyword == "if":
            condition, then, otherwise = value
            yield any_of(
                [{"allOf": [condition, then]}, {"allOf": [self._logic.negation(condition), otherwise]}]
            )
        else:
            for key, then in value.items():
                present = {"type": ["object"], "required": [key], "allOf": [then]}
                yield any_of([{"properties": {key: False}}, present])

    def _exclusive(self, options: list[Schema], part: JsonObject) -> Schema:
        """`oneOf` as `anyOf`: each option also excludes those that it may overlap. Raises UndecidedError."""
        exclusions: list[list[Schema]] = [[] for _ in options]
        for first, second in combinations(range(len(options)), 2):
            self._leniency.check_time()
            if self._logic.contradict([part, options[first], options[second]]):
                continue
            for own, other in ((first, second), (second, first)):
                exclusions[own].append(self._exclusion(options[own], options[other], part))
                if _count_cases({"allOf": exclusions[own]}) > _MAX_CASES:
                    raise UndecidedError
        return any_of(
            [{"allOf": [own, *more]} if more else own for own, more in zip(options, exclusions, strict=True)]
        )

    def _exclusion(self, own: Schema, other: Schema, part: JsonObject) -> Schema:
        """What keeps a value of `own` from fitting `other`.

        Rather than refuse a strict schema, it bars a property that `other` requires and `own` does not even name.
        """
        try:
            if _count_cases(opposite := self._logic.negation(other)) <= 8:
                return opposite
        except UndecidedError:
            pass
        ours = self._logic.conjuncts([own])
        named = {key for rule in ours for key in (*rule.get("properties", ()), *rule.get("required", ()))}
        named.update(part.get("required", ()))
        required = [key for rule in self._logic.conjuncts([other]) for key in rule.get("required", ())]
        foreign = [key for key in required if key not in named]
        if not (self._leniency.strict and foreign and "object" in kinds_of(ours)):
            raise UndecidedError
        return {"type": ["object"], "properties": {foreign[0]: False}, INEXACT: True}


def demand(part: JsonObject, schema: Schema) -> None:
    part.setdefault("allOf", []).append(schema)


def _count_cases(schema: Schema) -> int:
    """How many alternatives its combinators multiply out to."""
    if isinstance(schema, bool):
        return 1
    count = sum(map(_count_cases, schema.get("anyOf", [True])))
    for part in schema.get("allOf", ()):
        count *= _count_cases(part)
    return count
