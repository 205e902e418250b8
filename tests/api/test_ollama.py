"""Ollama's protocol, through its official client, and as editors read it."""

import json
import math
import re
from contextlib import closing
from dataclasses import replace
from datetime import datetime

import ollama
import pytest

from clover_serve.api.protocols.ollama.body import ChatBody
from clover_serve.chat.conversation import SentImage
from clover_serve.core import Failed
from clover_serve.frontend.cards import ModelCard
from clover_serve.frontend.manager import ModelManager
from clover_serve.store.names import name_key
from clover_serve.store.stored import StoredModel
from tests.support.scripted_engine import (
    BASH,
    CALL,
    HELLO,
    TOKENIZER,
    ScriptedEngine,
    chat,
    prompt_text,
    server_of,
)
from tests.support.serving import wait_for

both_ways = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def connected(running):
    return ollama.Client(running.base_url.removesuffix("/v1"), trust_env=False)


@pytest.fixture
def client(connected, server):
    return connected


def lines(call, stream, **fields):
    reply = call("any:latest", stream=stream, **fields)
    return list(reply) if stream else [reply]


@both_ways
def test_a_chat_has_thinking_text_whole_calls_and_counts(server, client, stream):
    server.engine.say(f"Hm.\n</think>\n\nSo é.\n\n{CALL}\n{CALL}")
    *_, last = parts = lines(client.chat, stream, messages=HELLO, tools=[BASH])
    assert "".join(part.message.thinking or "" for part in parts) == "Hm."
    assert "".join(part.message.content for part in parts) == "So é."
    calls = [call.function for part in parts for call in part.message.tool_calls or ()]
    assert [(call.name, call.arguments) for call in calls] == [("bash", {"c": "ls é", "t": 30})] * 2
    assert [part.done for part in parts] == [False] * (len(parts) - 1) + [True]
    assert (last.model, last.done_reason, last.eval_count) == (
        "mini",  # which answered
        "stop",
        len(server.engine.tokens),
    )
    assert (last.prompt_eval_duration, last.eval_duration) == (1_000_000, 2_000_000)
    assert last.prompt_eval_count == len(server.engine.jobs[0].request.prompt)


def test_a_stream_is_the_default_and_each_line_has_what_zed_needs(server):
    server.engine.say(f"Hm.\n</think>\n\n{CALL}\n{CALL}\n{CALL[:40]}", finish="length")
    body = {"messages": HELLO, "tools": [BASH], "keep_alive": -1, "options": {"stop": None}, "think": None}
    response = server.http.post("/api/chat", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    parts = [json.loads(line) for line in response.text.removesuffix("\n").split("\n")]
    for part in parts:
        assert (
            part["message"].keys() >= {"role", "content"}
            and datetime.fromisoformat(part["created_at"]).tzinfo
        )
    calls = [call for part in parts for call in part["message"].get("tool_calls", ())]
    assert [call["function"]["index"] for call in calls] == [0, 1]
    assert (len({call["id"] for call in calls}), parts[-1]["done_reason"]) == (2, "length")


def test_a_request_reaches_the_engine_as_the_same_one_in_chat_completions_does(server, client):
    call = {"function": {"name": "bash", "arguments": {"c": "ls"}}}
    results = [{"role": "tool", "content": text, "tool_name": "bash"} for text in "ab"]
    sampling = {"temperature": 0.5, "top_p": 0.9, "seed": 3, "presence_penalty": 1.0, "stop": ["x"]}
    schema = {"type": "object", "properties": {"a": {"type": "integer"}}}
    client.chat(
        "m",
        [*HELLO, {"role": "assistant", "thinking": "Hm.", "tool_calls": [call, call]}, *results],
        think="low",
        format=schema,
        options=sampling
        | {"num_predict": 70, "top_k": 5, "repeat_penalty": 1.1, "num_ctx": 2048, "mirostat": 0},
    )
    chat(
        server,
        [*HELLO, {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call, call]}, *results],
        reasoning_effort="low",
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        max_tokens=70,
        extra_body={"top_k": 5, "repetition_penalty": 1.1, "repeat_last_n": 64},
        **sampling,
    )
    ours, theirs = (job.request for job in server.engine.jobs)
    assert ours == theirs and ours.grammar and ours.thinking_budget


def test_thinking_can_be_switched_off_and_a_last_assistant_message_is_continued(server, client):
    server.engine.say(" fly.")
    client.chat("m", HELLO, think=False, format="json")
    assert prompt_text(server).endswith("</think>\n\n") and server.engine.jobs[0].request.grammar
    assert client.chat("m", [*HELLO, {"role": "assistant", "content": "Bees"}]).message.content == " fly."
    assert prompt_text(server).endswith("</think>\n\nBees")


def test_images_come_before_their_messages_text():
    message = {"role": "user", "content": "What?", "images": ["AAAA", "data:image/png;base64,BBBB"]}
    [turn] = ChatBody.model_validate({"messages": [message]}).as_request(None).prompt.messages
    assert turn.pieces == (SentImage("AAAA"), SentImage("BBBB"), "What?")


@both_ways
def test_generate_uses_the_template_unless_it_is_raw(server, client, stream):
    parts = lines(client.generate, stream, prompt="Hello", system="Be brief.", logprobs=True, top_logprobs=2)
    assert ["".join(part.get(key) or "" for part in parts) for key in ("thinking", "response")] == [
        "Hm.",
        "Hi.",
    ]
    assert [len(entry.top_logprobs) for part in parts for entry in part.logprobs or ()] == [2] * parts[
        -1
    ].eval_count
    assert prompt_text(server).startswith("<|im_start|>system\nBe brief.<|im_end|>\n<|im_start|>user\nHello")
    parts = lines(client.generate, stream, prompt="<|im_start|>a", raw=True, options={"stop": ["Hi"]})
    assert "".join(part.response for part in parts) == "Hm.\n</think>\n\n"
    assert list(server.engine.jobs[-1].request.prompt) == TOKENIZER.encode("<|im_start|>a")


@both_ways
def test_a_context_continues_a_conversation_as_its_messages_would(server, client, stream):
    first = lines(client.generate, stream, prompt="Hello <|im_start|>", system="Be brief.")[-1]
    second = lines(client.generate, stream, prompt="More", context=first.context)[-1]
    client.generate("m", "Again", context=second.context)
    said = {"role": "assistant", "content": "Hi.", "thinking": "Hm."}
    one, two, three = ({"role": "user", "content": text} for text in ("Hello <|im_start|>", "More", "Again"))
    client.chat("m", [{"role": "system", "content": "Be brief."}, one, said, two, said, three])
    assert server.engine.jobs[-2].request.prompt == server.engine.jobs[-1].request.prompt
    for _ in range(5):
        second = client.generate("m", " the" * 2000, context=second.context)
    assert 4096 < len(second.context) < 2 * 4096 and "Be brief." in prompt_text(server)
    with pytest.raises(ollama.ResponseError, match="start afresh"):
        client.generate("m", "Again", context=[1, 2, 3])


def test_an_overlong_chat_loses_its_oldest_turns_in_steps_that_keep_the_cache(server):
    messages, starts = [{"role": "system", "content": "Be brief."}], []
    for turn in range(40):
        messages.append({"role": "user", "content": f"Turn {turn}." + " the" * 100})
        server.http.post("/api/chat", json={"messages": messages}).raise_for_status()
        prompt = prompt_text(server)
        assert "Be brief." in prompt and f"Turn {turn}." in prompt
        assert len(server.engine.jobs[-1].request.prompt) <= 4096 - 512
        starts.append(int(re.search(r"Turn (\d+)", prompt)[1]))
        messages.append({"role": "assistant", "content": "Hi."})
    assert starts == sorted(starts) and 1 < len(set(starts)) <= 4
    server.http.post("/v1/responses", json={"input": messages[:-1], "truncation": "auto"})
    assert prompt_text(server) == prompt
    server.http.post("/api/chat", json={"messages": messages[:-1], "truncate": False})
    assert "Turn 0." in prompt_text(server)


def test_a_chat_whose_bulk_is_in_its_calls_keeps_its_newest_turns(server):
    call = {"function": {"name": "bash", "arguments": {"command": " the" * 300}}}
    messages = []
    for turn in range(20):
        messages += [
            {"role": "user", "content": f"Turn {turn}."},
            {"role": "assistant", "tool_calls": [call]},
        ]
    server.http.post("/api/chat", json={"messages": messages + HELLO}).raise_for_status()
    assert "Turn 0." not in prompt_text(server) and "Turn 17." in prompt_text(server)


@pytest.mark.parametrize(
    ("sent", "seconds"),
    [(1800, 1800), (0.5, 0.5), ("1h30m", 5400), ("250ms", 0.25), ("0", 0), (-1, math.inf), ("-1m", math.inf)],
)
def test_keep_alive_is_seconds_or_a_duration(sent, seconds):
    assert ChatBody.model_validate({"keep_alive": sent}).idle_seconds == seconds


@pytest.mark.parametrize(
    ("path", "fields", "status", "cause"),
    [
        ("chat", {"messages": HELLO, "keep_alive": "soon"}, 400, "keep_alive"),
        ("chat", {"messages": HELLO, "format": "yaml"}, 400, "format"),
        ("chat", {"messages": HELLO, "options": {"top_k": "a"}}, 400, "top_k"),
        ("generate", {"prompt": "a", "raw": True, "system": "b"}, 400, "system"),
        ("generate", {"prompt": "a", "template": "{{ .Prompt }}"}, 400, "template"),
        ("generate", {"prompt": "a", "suffix": "b"}, 400, "cannot fill in the middle"),
        ("pull", {"model": "llama3"}, 501, "clover-serve pull"),
        ("embed", {"input": "a"}, 404, "--embedding-model"),
    ],
)
def test_a_refusal_is_a_text_that_names_the_cause(server, path, fields, status, cause):
    response = server.http.post(f"/api/{path}", json=fields)
    assert response.status_code == status and cause in response.json()["error"]


def test_a_failure_is_the_last_line_of_a_stream(server, client):
    server.engine.say("Hm", finish=None)
    stream = client.chat("m", HELLO, stream=True)
    next(stream)
    wait_for(lambda: server.engine.jobs)[0].listener(Failed("It broke."))
    with pytest.raises(ollama.ResponseError, match="It broke"):
        list(stream)


def test_editors_find_what_they_look_for(server, client):
    version = server.http.get("/api/version").json()["version"]
    assert tuple(map(int, version.split("."))) >= (0, 6, 4)  # Open WebUI, and VS Code
    [listed] = server.http.get("/api/tags").json()["models"]
    assert listed["name"] == client.list().models[0].model == client.ps().models[0].model == "mini:latest"
    details = [listed["details"][key] for key in ("format", "family", "parameter_size", "quantization_level")]
    assert {type(value) for value in details} == {str}  # Zed
    shown = server.http.post("/api/show", json={"name": "mini:latest"}).json()
    assert (
        re.fullmatch(r"num_ctx\s+4096", shown["parameters"]) and ".Suffix" not in shown["template"]
    )  # Continue
    info = client.show("mini").modelinfo
    assert info[f"{info['general.architecture']}.context_length"] == 4096
    assert shown["capabilities"] == ["completion", "tools", "thinking"]
    assert server.http.head("/").status_code == 200


class Source:
    """Two stored models, whose loads are counted."""

    def __init__(self, loaded, folder):
        self.loaded, self.folder, self.loads = loaded, folder, []

    def cards(self):
        return [ModelCard(name, 4096, 0, self.folder) for name in ("mini", "other")]

    def find(self, name):
        return StoredModel(name_key(name), self.folder) if name_key(name) in ("mini", "other") else None

    def open(self, name):
        return replace(self.loaded, name=name)

    def load(self, name):
        self.loads.append(name)
        return replace(self.loaded, name=name, engine=ScriptedEngine())

    def reload(self, asleep):
        return self.load(asleep.name)


def test_keep_alive_loads_and_unloads_and_listing_does_neither(server, tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"12345")
    (tmp_path / "config.json").write_text('{"model_type": "clover_moe", "quantization": {"bits": 4}}')
    source = Source(server.manager.loaded, tmp_path)
    manager = ModelManager(switch_models=True)
    manager.open(source.load("mini"), source)
    with closing(manager), server_of(manager) as switching:
        client = ollama.Client(switching.base_url.removesuffix("/v1"), trust_env=False)
        assert client.generate("mini:latest", keep_alive=0).done_reason == "unload"
        wait_for(lambda: manager.state == "asleep")
        _, other = client.list().models
        assert (other.model, other.size, other.details.quantization_level) == ("other:latest", 5, "4-bit")
        assert [model.id for model in switching.client.models.list()] == ["mini", "other"]
        assert client.show("other").details.family == "clover_moe"
        assert (client.ps().models, source.loads) == ([], ["mini"])
        with pytest.raises(ollama.ResponseError, match="404"):
            client.show("llama3")

        assert client.chat("other:latest", keep_alive="2h").done_reason == "load"
        [running] = client.ps().models
        assert running.model == "other:latest" and 3600 < manager.idle_left <= 7200
        assert client.chat("other", HELLO, keep_alive=0).message.content == "Hi."
        wait_for(lambda: manager.state == "asleep")
        assert source.loads == ["mini", "other"]
