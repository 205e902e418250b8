import json
from pathlib import Path

import pytest

REQUESTS = sorted((Path(__file__).parent / "requests").glob("*.json"))
UNSUPPORTED = {"fault-tool-choice-named": "tool_choice"}


@pytest.mark.parametrize("path", REQUESTS, ids=lambda path: path.stem)
def test_each_recorded_request_is_answered(server, path):
    case = json.loads(path.read_text(encoding="utf-8"))
    response = server.http.post(case["path"], headers=case["headers"], json=case["body"])
    if path.stem in UNSUPPORTED:
        assert (response.status_code, response.json()["error"]["param"]) == (400, UNSUPPORTED[path.stem])
        return
    assert response.status_code == case["expect"]["status"]
    if case["body"].get("stream"):
        *events, done, nothing = response.text.split("\n\n")
        *chunks, usage = (json.loads(event.removeprefix("data: ")) for event in events)
        assert (done, nothing) == ("data: [DONE]", "")
        assert chunks[-1]["choices"][0]["finish_reason"] == "stop"
        assert usage["usage"]["prompt_tokens"] == len(server.engine.jobs[0].request.prompt)
