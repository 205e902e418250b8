"""Schemathesis against the server's own OpenAPI document. FUZZ_EXAMPLES makes the run longer."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.specs.openapi import checks

import clover_serve
from clover_serve.frontend.manager import ModelManager
from tests.api.test_refusals import POSTS, good
from tests.support.scripted_engine import BASH, CALL, server_of

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", "6"))
CHECKS = [
    schemathesis.checks.not_a_server_error,
    checks.status_code_conformance,
    checks.content_type_conformance,
    checks.response_schema_conformance,
]


@pytest.fixture(scope="module")
def document(running):
    return schemathesis.openapi.from_dict(running.http.get("/openapi.json").json())


def check(server, case):
    return case.call_and_validate(
        base_url=server.base_url.removesuffix("/v1"), checks=CHECKS, proxies={"http": ""}
    )


@pytest.mark.parametrize("path", POSTS)
def test_generated_requests_get_documented_replies_and_no_500(server, document, path):
    @settings(max_examples=EXAMPLES, suppress_health_check=list(HealthCheck))
    @given(document[path]["POST"].as_strategy())
    def run(case):
        server.engine.reset()
        check(server, case)

    run()


@pytest.mark.parametrize("path", POSTS)
def test_a_full_reply_is_as_documented(server, document, path):
    server.engine.say(f"Hm.\n</think>\n\nSo.\n\n{CALL}")
    tools = [BASH | BASH["function"]] if "/messages" not in path else [{"name": "bash"}]
    tools *= "prompt" not in good(path)
    body = good(path) | {"tools": tools, "thinking": {"type": "adaptive"}}
    body |= {"stream": False}
    assert check(server, document[path]["POST"].Case(body=body)).status_code == 200


def test_the_document_is_valid_and_describes_the_model_list(server, document):
    document.validate()
    for path in ("/v1/models", "/tokenizer_info", "/api/tags", "/api/ps", "/api/version"):
        check(server, document[path]["GET"].Case())
    check(server, document["/v1/models/{name}"]["GET"].Case(path_parameters={"name": "any"}))


def operations(server):
    paths = server.http.get("/openapi.json").json()["paths"]
    return [
        (method, path, operation) for path, methods in paths.items() for method, operation in methods.items()
    ]


def json_body(operation):
    return operation.get("requestBody", {}).get("content", {}).get("application/json", {})


def undescribed(schema, path):
    if isinstance(schema, dict):
        for name, field in schema.get("properties", {}).items():
            yield from [] if field.get("description") else [f"{path}.{name}"]
            yield from undescribed(field, f"{path}.{name}")
        for inner in (*schema.get("anyOf", ()), schema.get("items")):
            yield from undescribed(inner, path)


def test_every_route_and_every_field_is_described(server):
    for _, path, operation in operations(server):
        assert operation.get("description") and len(operation.get("tags", ())) == 1, path
        assert all(parameter["description"] for parameter in operation.get("parameters", ())), path
        assert list(undescribed(json_body(operation).get("schema"), path)) == []
    ids = [operation["operationId"] for _, _, operation in operations(server)]
    assert len(ids) == len(set(ids))


def test_every_example_works_on_the_demo():
    with clover_serve.load("demo", context=1024) as model, server_of(ModelManager(model._loaded)) as demo:
        replies = {}
        for method, path, operation in sorted(operations(demo), key=lambda each: each[0], reverse=True):
            if "embed" in path:  # test_embeddings.py has those
                continue
            in_path = {
                each["name"]: each["example"] for each in operation.get("parameters", ()) if "example" in each
            }
            if "id" in in_path:  # the one thing that a reader has to fill in
                in_path["id"] = replies["/v1/responses"].json()["id"]
            body = json_body(operation)["example"] if method == "post" else None
            replies[path] = demo.http.request(method, path.format(**in_path), json=body)
            assert replies[path].status_code == 200, path
    for path in (
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
        "/api/chat",
        "/api/generate",
    ):
        assert "Sorted: apple, fig, pear" in replies[path].text, path


@pytest.mark.parametrize("path", ["/chat/completions", "/completions", "/responses"])
def test_openais_routes_answer_without_their_v1(server, path):
    assert "Hi." in server.http.post(path, json=good(f"/v1{path}") | {"max_tokens": 99}).text
    assert server.http.get("/models").json() == server.http.get("/v1/models").json()
