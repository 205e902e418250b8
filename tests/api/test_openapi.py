"""Schemathesis against the server's own OpenAPI document. FUZZ_EXAMPLES makes the run longer."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, given, settings
from schemathesis.specs.openapi import checks

from tests.api.test_refusals import POSTS, good
from tests.support.scripted_engine import BASH, CALL, HELLO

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
    tools = [BASH | BASH["function"]] if path != "/v1/messages" else [{"name": "bash"}]
    body = good(path) | {"messages": HELLO, "tools": tools, "thinking": {"type": "adaptive"}}
    assert check(server, document[path]["POST"].Case(body=body)).status_code == 200


def test_the_document_is_valid_and_describes_the_model_list(server, document):
    document.validate()
    check(server, document["/v1/models"]["GET"].Case())
    check(server, document["/v1/models/{name}"]["GET"].Case(path_parameters={"name": "any"}))
