"""Each agent's way of resending its history, replayed against the real server and its prefix cache."""

import json
from contextlib import closing
from itertools import pairwise

import anthropic
import pytest

from tests.support.paths import shared
from tests.support.scripted_model import scripted_model, write_mini_model, write_qwen_model
from tests.support.serving import Endpoint

PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}, "mode": {"type": "string"}}}
READ = {"name": "read", "description": "Read a file.", "parameters": PARAMETERS}
CALL = (
    "<tool_call>\n<function=read>\n<parameter=path>\nbé.py\n</parameter>\n<parameter=mode>\nall\n</parameter>\n"
    "</function>\n</tool_call>"
)


def script(prompt):
    thought = "Let me see.\n</think>\n\n" if prompt.endswith("<think>\n") else ""
    return thought + (CALL if prompt.rfind("Question") > prompt.rfind("Contents") else "Done.")


@pytest.fixture(scope="module", params=["mini", "qwen"])
def server(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("patterns") / "model"
    if request.param == "qwen":
        write_qwen_model(folder, shared("real/qwen3.6"))
    else:
        write_mini_model(folder)
    with scripted_model(folder, None) as (url, engine), closing(Endpoint(f"{url}/v1")) as endpoint:
        engine.script, endpoint.engine = script, engine
        yield endpoint


class Pi:
    """Sends everything back as it came. `step` sends the history, runs any call, and says if there was one."""

    def __init__(self, server, thinking):
        self.server, self.thinking, self.history = server, thinking, []
        self.system = f"You are {type(self).__name__}, {thinking}."

    def say(self, text):
        self.history.append({"role": "user", "content": text})

    def step(self):
        message = self.chat([{"role": "system", "content": self.system}, *self.sent()], [READ])
        self.history.append(self.kept(message))
        for call in message.get("tool_calls") or ():
            self.history.append({"role": "tool", "tool_call_id": call["id"], "content": "Contents."})
        return bool(message.get("tool_calls"))

    def chat(self, messages, tools):
        reply = self.server.client.chat.completions.create(
            model="m",
            messages=messages,
            tools=[{"type": "function", "function": tool} for tool in tools],
            extra_body={"chat_template_kwargs": {"enable_thinking": self.thinking}},
        )
        return reply.choices[0].message.model_dump(exclude_none=True)

    def sent(self):
        return self.history

    def kept(self, message):
        return message


class Opencode(Pi):
    def say(self, text):
        self.chat([{"role": "system", "content": "Make a title."}, {"role": "user", "content": "Hi."}], [])
        super().say(text)


class Hermes(Pi):
    def kept(self, message):
        for function in (call["function"] for call in message.get("tool_calls", ())):
            function["arguments"] = json.dumps(json.loads(function["arguments"]), sort_keys=True)
        return {key: value for key, value in message.items() if key != "reasoning_content"}


class OpenClaw(Pi):
    def sent(self):
        return [*self.history, {"role": "user", "content": f"Status {len(self.history)}"}]


class Codex(Pi):
    def step(self):
        output = self.server.client.responses.create(
            model="m",
            input=[{"role": "developer", "content": self.system}, *self.history],
            tools=[{"type": "function", **READ}],
            reasoning={"effort": "high" if self.thinking else "none"},
        ).output
        self.history += [item.model_dump(exclude_none=True) for item in output]
        calls = [item.call_id for item in output if item.type == "function_call"]
        self.history += [
            {"type": "function_call_output", "call_id": id_, "output": "Contents."} for id_ in calls
        ]
        return bool(calls)


class ClaudeCode(Pi):
    def step(self):
        url, tool = self.server.base_url.removesuffix("/v1"), {"name": "read", "input_schema": PARAMETERS}
        system = (f"x-anthropic-billing-header: cch={len(self.history)}", self.system)
        with anthropic.Anthropic(
            base_url=url, api_key="none", http_client=anthropic.DefaultHttpxClient(trust_env=False)
        ) as client:
            content = client.messages.create(
                model="m",
                max_tokens=500,
                system=[{"type": "text", "text": text} for text in system],
                messages=self.history,
                tools=[tool],
                thinking={"type": "adaptive" if self.thinking else "disabled"},
            ).content
        self.history.append(
            {"role": "assistant", "content": [b.model_dump(exclude_none=True) for b in content]}
        )
        calls = [block.id for block in content if block.type == "tool_use"]
        for id_ in calls:
            self.say([{"type": "tool_result", "tool_use_id": id_, "content": "Contents."}])
            self.history.append({"role": "system", "content": "A reminder."})
        return bool(calls)


@pytest.mark.parametrize("thinking", [True, False])
@pytest.mark.parametrize("pattern", [Pi, Opencode, Codex, Hermes, OpenClaw, ClaudeCode])
def test_a_turn_prefills_no_more_than_the_previous_reply_and_the_new_messages(server, pattern, thinking):
    agent, turns = pattern(server, thinking), []
    for question in ("Question one.", "Question two."):
        agent.say(question)
        for calls_a_tool in (True, False):
            assert agent.step() == calls_a_tool
            turns.append(server.engine.turns[-1])

    spell = server.engine.tokenizer.decode
    for before, after in pairwise(turns):
        cached = spell(after.request.prompt[: after.timings.cache_n])
        if pattern is OpenClaw:
            assert cached == before.prompt.rpartition("<|im_start|>user\nStatus")[0]
        elif pattern is Hermes:
            assert cached.startswith(before.prompt.rpartition("<|im_start|>assistant")[0])
        else:
            assert cached == before.prompt + script(before.prompt)
