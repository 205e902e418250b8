"""Rewrites a JSON Schema, of any draft, into the keywords that llguidance enforces.

A keyword that restricts nothing is dropped. One that can be said in other keywords is rewritten. Any other is
loosened: it is left out, or in a strict schema refused. In the result, `type` is always a list, `const` is an `enum`,
and every `$ref` points into the root's `$defs`.
"""

from collections import deque
from graphlib import CycleError, TopologicalSorter
from typing import Any

from clover_serve.chat.conversation import JsonObject
from clover_serve.chat.grammar.conditions import (
    CONDITIONS,
    DEPENDENCIES,
    NO_GRAMMAR,
    ConditionRewriter,
    demand,
)
from clover_serve.chat.grammar.leniency import INEXACT, Leniency
from clover_serve.chat.grammar.logic import KEYWORDS_OF, KIND_OF, KINDS
from clover_serve.chat.grammar.probes import compile_error, json_grammar, walk_error
from clover_serve.chat.grammar.schemas import (
    COMBINATORS,
    References,
    Schema,
    SchemaError,
    UnsatisfiableError,
    listed,
    objects,
)
from clover_serve.chat.limits import MAX_ITEMS, MAX_PROPERTIES, MAX_SCHEMA_DEPTH

_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_GENERAL = ("type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef", "anyOf", "allOf", *CONDITIONS)
_NO_LIMIT = 10**7  # no reply has this many characters, items or properties
_LARGEST_NUMBER = 2**53 - 1
_MALFORMED = "its value is malformed"
_CUT_DEPTHS = (8, 4, 2, 1, 0)


def simplified(root: JsonObject, leniency: Leniency) -> JsonObject:
    """A schema that compiles. Raises SchemaError if no value fits, or if a strict one cannot be enforced.

    Keywords that are fine alone can fail together. Then the kind that llguidance blames is loosened throughout, and
    if it blames none, all that lies below some depth.
    """
    skipped: dict[str, str] = {}
    depths, depth, error = iter(_CUT_DEPTHS), None, None
    while True:
        attempt = Leniency(leniency.strict, leniency.deadline)
        schema = _Simplifier(root, attempt, skipped, depth).run()
        if depth is not None:
            attempt.loosened.append(f"what is nested over {depth} deep ({error})")
        if not (error := _reference_error(schema) or compile_error(json_grammar(schema))):
            leniency.loosened += attempt.loosened
            return schema
        if "unsatisfiable" in error.lower() and "while processing" not in error:
            raise UnsatisfiableError(error)
        if blamed := [keyword for keyword in _blamed(error) if keyword not in skipped]:
            skipped |= dict.fromkeys(blamed, f"together with the rest, {error}")
        elif leniency.strict or (depth := next(depths, None)) is None:
            raise SchemaError(error)


def standalone(schema: Schema, root: JsonObject) -> JsonObject:
    """A part of a simplified schema as one of its own, with only the definitions that it reaches."""
    reached: dict[str, Schema] = {}
    waiting = _used(schema)
    while waiting:
        if (name := waiting.pop()) not in reached and name in root[
            "$defs"
        ]:  # a constant may look like a $ref
            reached[name] = root["$defs"][name]
            waiting += _used(reached[name])
    return {"allOf": [schema], "$defs": reached}


class _Simplifier:
    """One attempt. The first pass copies what restricts a value; the second needs every reference resolved."""

    def __init__(
        self, root: JsonObject, leniency: Leniency, skipped: dict[str, str], depth: int | None
    ) -> None:
        self._root, self._leniency, self._skipped, self._max_depth = root, leniency, skipped, depth
        self._references = References(root)
        self._names: dict[tuple[int, int], str] = {}
        self._undefined: deque[tuple[str, JsonObject, str, int]] = deque()
        self._definitions: dict[str, Schema] = {}
        self._unfinished: list[tuple[JsonObject, str]] = []  # the parts that the second pass rewrites
        self._errors: dict[str, str | None] = {}  # by grammar

    def run(self) -> JsonObject:
        schema = self._copy(self._root, "#", 0)
        while self._undefined:
            name, target, path, depth = self._undefined.popleft()
            self._definitions[name] = self._copy(target, path, depth)
        conditions = ConditionRewriter(self._definitions, self._leniency, self._skipped)
        for part, path in self._unfinished:
            conditions.rewrite(part, path)
        return {"allOf": [schema], "$defs": self._definitions}

    def _copy(self, sent: Any, path: str, depth: int) -> Schema:
        if isinstance(sent, bool):
            return sent
        self._leniency.check_time()
        part: JsonObject = {}
        if not isinstance(sent, dict):
            self._leniency.drop(part, "the schema", path, "it is not an object")
            return part
        if self._max_depth is not None and depth > self._max_depth:
            return {INEXACT: True}
        keywords = _current_draft(sent)
        failures = {}
        for keyword, value in keywords.items():
            try:
                if keyword in self._skipped and keyword != "oneOf":
                    raise _KeywordError(self._skipped[keyword])
                self._copy_keyword(part, keyword, value, sent, f"{path}/{keyword}", depth + 1)
            except _KeywordError as error:
                failures[keyword] = str(error)
        for keyword, cause in failures.items():
            self._leniency.drop(part, keyword, path, cause)
        self._try_scalars(part, path)
        self._try_object(part, path)
        if not part.keys().isdisjoint((*CONDITIONS, "propertyNames")):
            self._unfinished.append((part, path))
        return part or True

    def _copy_keyword(
        self, part: JsonObject, keyword: str, value: Any, sent: JsonObject, path: str, depth: int
    ) -> None:
        """Raises _KeywordError."""

        def each(schemas: JsonObject) -> JsonObject:
            return {key: self._copy(schema, f"{path}/{key}", depth) for key, schema in schemas.items()}

        match keyword, value:
            case "type", [*names] if names and all(name in (*KINDS, "integer") for name in names):
                part[keyword] = names
            case "enum", list():
                part[keyword] = value
            case "const", _:
                demand(part, {"enum": [value]})
            case "$ref", _:
                self._copy_reference(part, sent, depth)
            case "allOf" | "anyOf" | "oneOf" | "prefixItems", list() if value or keyword == "prefixItems":
                part.setdefault(keyword, []).extend(
                    each({str(at): one for at, one in enumerate(value)}).values()
                )
            case "properties" | "required", dict() | list() if len(value) > MAX_PROPERTIES:
                raise _KeywordError(f"it has more than {MAX_PROPERTIES} properties")
            case "properties" | "patternProperties", dict():
                part[keyword] = each(value)
            case "required", list() if all(isinstance(name, str) for name in value):
                part[keyword] = list(dict.fromkeys(value))
            case "items" | "additionalProperties" | "propertyNames", _:
                if (
                    schema := self._copy(value, path, depth)
                ) is not True or keyword == "additionalProperties":
                    part[keyword] = schema
            case "not", _:
                part[keyword] = self._copy(value, path, depth)
            case "if", _:
                clauses = {clause: sent.get(clause, True) for clause in ("if", "then", "else")}
                part[keyword] = list(each(clauses).values())
            case "dependencies" | "dependentRequired" | "dependentSchemas", dict():
                part[keyword] = each(
                    {
                        key: {"required": then} if isinstance(then, list) else then
                        for key, then in value.items()
                    }
                )
            case "format", _:
                part |= {keyword: value} if value in _FORMATS else {INEXACT: True}  # any other is only a note
            case "pattern", str():
                part[keyword] = value
            case _, int() | float() if KIND_OF.get(keyword) == "number" and not isinstance(value, bool):
                part[keyword] = value
            case _, int() | float() if keyword[:3] in ("min", "max") and value >= 0 and value == int(value):
                self._copy_count(part, keyword, int(value))
            case "uniqueItems" | "contains" | "unevaluatedItems" | "unevaluatedProperties", _:
                raise _KeywordError(NO_GRAMMAR)
            case "$dynamicRef" | "$recursiveRef", _:
                raise _KeywordError(NO_GRAMMAR)
            case _:
                raise _KeywordError(_MALFORMED)

    def _copy_count(self, part: JsonObject, keyword: str, count: int) -> None:
        is_least = keyword.startswith("min")
        if count == 0 if is_least else count >= _NO_LIMIT:
            return
        if keyword.endswith("Items") and count > MAX_ITEMS:
            if is_least or not self._leniency.strict:
                raise _KeywordError(f"it is over {MAX_ITEMS}")
            count, part[INEXACT] = MAX_ITEMS, True
        part[keyword] = count

    def _copy_reference(self, part: JsonObject, sent: JsonObject, depth: int) -> None:
        if (target := self._references.target(sent)) is None:
            raise _KeywordError(f"{sent['$ref']!r:.100} does not point to a part of this schema")
        if isinstance(target, bool):
            demand(part, target)
            return
        # Under a limit of depth, a target is copied for each depth that it is met at, which also unrolls recursion.
        key = id(target), 0 if self._max_depth is None else depth
        if key not in self._names:
            self._names[key] = f"d{len(self._names)}"
            self._undefined.append((self._names[key], target, sent["$ref"], depth))
        part["$ref"] = f"#/$defs/{self._names[key]}"

    def _error(self, schema: JsonObject, walk: bool = False) -> str | None:
        if (grammar := json_grammar(schema)) not in self._errors:
            self._leniency.check_time()
            error = (walk_error if walk else compile_error)(grammar)
            self._errors[grammar] = None if error is None or "unsatisfiable" in error.lower() else error
        return self._errors[grammar]

    def _try_scalars(self, part: JsonObject, path: str) -> None:
        """Loosen the keywords of a string or number that llguidance rejects, or would be slow to match."""

        def error(kind: str) -> str | None:
            own = {keyword: part[keyword] for keyword in KEYWORDS_OF[kind] if keyword in part}
            return self._error({"type": kind} | own, walk="pattern" in own) if own else None

        if error("number") and self._leniency.strict:  # such as the largest double, for "no limit"
            for bound in part.keys() & set(KEYWORDS_OF["number"][:4]):
                if part[bound] > _LARGEST_NUMBER if "ax" in bound else part[bound] < -_LARGEST_NUMBER:
                    part[bound], part[INEXACT] = _LARGEST_NUMBER * (1 if "ax" in bound else -1), True
        if "pattern" in part and (cause := self._error({"type": "string", "pattern": part["pattern"]}, True)):
            self._leniency.drop(part, "pattern", path, cause)
        for kind, keywords in (
            ("number", KEYWORDS_OF["number"][::-1]),
            ("string", ("format", "maxLength", "minLength")),
        ):
            for keyword in keywords:
                if keyword in part and (cause := error(kind)):
                    self._leniency.drop(part, keyword, path, cause)

    def _try_object(self, part: JsonObject, path: str) -> None:
        if patterns := list(part.get("patternProperties", ())):
            causes = [self._error({"type": "string", "pattern": pattern}, True) for pattern in patterns]
            causes.append(self._error({"patternProperties": dict.fromkeys(patterns, True)}))
            if cause := next(filter(None, causes), None):
                self._leniency.drop(part, "patternProperties", path, cause)
        named = part.get("properties", {})
        is_closed = part.get("additionalProperties") is False and "patternProperties" not in part
        if part.get("minProperties", _NO_LIMIT) <= len(part.get("required", ())):
            del part["minProperties"]
        if is_closed and part.get("maxProperties", -1) >= len(named):
            del part["maxProperties"]
        for keyword in ("maxProperties", "minProperties"):
            if keyword not in part:
                continue
            outline = {key: part[key] for key in ("required", "minProperties", keyword) if key in part}
            outline |= {"properties": dict.fromkeys(named, True), "additionalProperties": not is_closed}
            if not self._error(outline):
                continue
            may_close = (
                self._leniency.strict and "patternProperties" not in part
            )  # the named ones can be counted
            if may_close and not self._error(outline | {"additionalProperties": False}):
                part["additionalProperties"], part[INEXACT], is_closed = False, True, True
                continue
            self._leniency.drop(part, keyword, path, "optional properties cannot be counted")


class _KeywordError(Exception):
    """Why one keyword cannot be enforced."""


def _current_draft(sent: JsonObject) -> JsonObject:
    """The keywords that restrict a value, as draft 2020-12 spells them."""
    schema = dict(sent)
    if isinstance(schema.get("type"), str):
        schema["type"] = [schema["type"]]
    if isinstance(schema.get("items"), list):
        schema["prefixItems"], schema["items"] = schema["items"], schema.get("additionalItems", True)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(schema.get(flag), bool) and schema.pop(flag) and bound in schema:
            schema[flag] = schema.pop(bound)
    for unevaluated, rest in (
        ("unevaluatedProperties", "additionalProperties"),
        ("unevaluatedItems", "items"),
    ):
        is_alone = schema.keys().isdisjoint((*COMBINATORS, "$ref", "if", "contains", *DEPENDENCIES))
        if unevaluated in schema and (is_alone or rest in schema):
            schema.setdefault(rest, schema.pop(unevaluated))
    restricts_nothing = {
        "additionalItems": True,
        "required": schema.get("required") in (False, []),
        "uniqueItems": schema.get("uniqueItems") is False or schema.get("maxItems") in (0, 1),
        "contains": schema.get("minContains") == 0 and "maxContains" not in schema,
        "if": all(schema.get(clause, True) in (True, {}) for clause in ("then", "else")),
        "unevaluatedProperties": schema.get("unevaluatedProperties") in (True, {}),
        "unevaluatedItems": schema.get("unevaluatedItems") in (True, {}),
    }
    types = ["number" if name == "integer" else name for name in listed(schema.get("type"))]
    kinds = types if types and all(name in KINDS for name in types) else KINDS
    kept = [
        keyword
        for keyword, value in schema.items()
        if (KIND_OF[keyword] in kinds if keyword in KIND_OF else keyword in _GENERAL)
        and not restricts_nothing.get(keyword)
        and (value is not None or keyword == "const")
    ]
    # llguidance reads the keywords between two combinators as a schema of their own, so the plain ones stay together.
    first = kept[: kept.index("properties")] if "properties" in kept else []
    kept.sort(
        key=lambda keyword: 0 if keyword in KIND_OF or keyword == "type" else -1 if keyword in first else 1
    )
    return {keyword: schema[keyword] for keyword in kept}


def _blamed(error: str) -> tuple[str, ...]:
    if "min/maxProperties" in error:
        return "minProperties", "maxProperties"
    return ("patternProperties",) if "patternProperty" in error else CONDITIONS


def _used(schema: Schema) -> list[str]:
    references = (part.get("$ref") for part, _ in objects(schema))
    return [name[8:] for name in references if isinstance(name, str) and name.startswith("#/$defs/d")]


def _reference_error(root: JsonObject) -> str | None:
    """Why compiling would be unsafe: llguidance recurses into each definition that it has not met yet."""
    parts: dict[str, Schema] = root["$defs"] | {"#": root["allOf"][0]}
    own = {name: max((depth for _, depth in objects(part)), default=1) for name, part in parts.items()}
    uses = {name: parts.keys() & _used(part) for name, part in parts.items()}
    deepest: dict[str, int] = {}
    try:
        for name in TopologicalSorter(uses).static_order():
            deepest[name] = own[name] + max((deepest[used] for used in uses[name]), default=0)
    except CycleError:
        deepest["#"] = sum(own[name] for name in parts if uses[name]) + max(own.values())
    if deepest["#"] > MAX_SCHEMA_DEPTH:
        return f"its references lead more than {MAX_SCHEMA_DEPTH} levels deep"
    try:
        TopologicalSorter({name: _used_in_place(part) for name, part in parts.items()}).prepare()
    except CycleError:
        return "a $ref leads back to itself, with no array or object between"
    return None


def _used_in_place(schema: Schema) -> list[str]:
    if isinstance(schema, bool):
        return []
    inner = [
        name for part in (*schema.get("allOf", ()), *schema.get("anyOf", ())) for name in _used_in_place(part)
    ]
    return [*inner, schema["$ref"][8:]] if "$ref" in schema else inner
