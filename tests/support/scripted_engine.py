"""The real HTTP server and tokenizer, in front of an engine that says what it is told to."""

import json
import threading
from contextlib import contextmanager

from clover_serve.api.address import base_url, listen
from clover_serve.api.app import create_app
from clover_serve.api.server import HttpServer
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineInfo, EngineStats, Logprobs, SamplingParams, Timings, Tokens
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel
from tests.support.paths import CLOVER_MINI
from tests.support.serving import Endpoint

TOKENIZER = Tokenizer.load(CLOVER_MINI / "hf")
DEFAULTS = SamplingParams(temperature=0.5, top_p=0.75, presence_penalty=0.25, frequency_penalty=0.0)
STOP = 505
NO_TOKEN = 600
HELLO = [{"role": "user", "content": "Hello"}]
BASH_SCHEMA = {"properties": {"c": {"type": "string"}, "t": {"type": "number"}}}
BASH = {"type": "function", "function": {"name": "bash", "parameters": BASH_SCHEMA}}
CALL = (
    "<tool_call>\n<function=bash>\n<parameter=c>\nls é\n</parameter>\n"
    "<parameter=t>\n30\n</parameter>\n</function>\n</tool_call>"
)


def chat(server, messages=HELLO, **options):
    return server.client.chat.completions.create(model="anything", messages=messages, **options)


def prompt_text(server):
    return TOKENIZER.decode(server.engine.jobs[-1].request.prompt)


def sent_events(response):
    """The objects of a stream. An `event:` line must name its object's type."""
    assert response.headers["content-type"].startswith("text/event-stream")
    *frames, nothing = response.text.split("\n\n")
    assert nothing == ""
    events = []
    for frame in frames:
        *name, data = frame.split("\n")
        events.append(data if data == "data: [DONE]" else json.loads(data.removeprefix("data: ")))
        assert name == ([f"event: {events[-1]['type']}"] if "type" in events[-1] else [])
    return events


class Job:
    def __init__(self, request, listener):
        self.request = request
        self.sampling = request.sampling.with_defaults(DEFAULTS)
        self.listener = listener
        self.cancelled = threading.Event()
        self.cancel = self.cancelled.set


class ScriptedEngine:
    info = EngineInfo(4096, 512, ("auto", "causal"), "reference", "float32", "cpu")

    def __init__(self):
        self.reset()

    def reset(self):
        self.healthy = True
        self.stats = EngineStats()
        self.refusal = None
        self.cached = 0
        self.jobs = []
        self.say("Hm.\n</think>\n\nHi.")

    def say(self, text, finish="stop", width=3):
        """Answer with `text`, `width` tokens to an event. With no `finish`, then fall silent."""
        self.tokens = TOKENIZER.encode(text) + ([STOP] if finish == "stop" else [])
        self.finish, self.width = finish, width

    def close(self):
        pass

    def unload(self):
        self.close()

    def compile(self, grammar):
        return None

    def submit(self, request, listener):
        if self.refusal:
            raise self.refusal
        job = Job(request, listener)
        self.jobs.append(job)
        threading.Thread(
            target=self._play, args=(job, self.tokens, self.finish, self.width, self.cached)
        ).start()
        return job

    @staticmethod
    def _play(job, tokens, finish, width, cached):
        for cycle, start in enumerate(range(0, len(tokens), width), 1):
            ids = tuple(tokens[start : start + width])
            count = start + len(ids)
            logprobs = None
            if (wanted := job.request.sampling.logprobs) is not None:
                logprobs = tuple(
                    Logprobs(-0.5, ((id_, -0.5), (NO_TOKEN, -float("inf")))[:wanted]) for id_ in ids
                )
            timings = Timings(len(job.request.prompt) - cached, 1.0, count, 2.0, cycle, 7, 5, cached)
            job.listener(Tokens(ids, logprobs, timings, finish if count == len(tokens) else None))


@contextmanager
def scripted_server(api_key=None, port=0, name="mini"):
    engine = ScriptedEngine()
    manager = ModelManager(
        LoadedModel(name, engine, TOKENIZER, ChatTemplate.load(CLOVER_MINI / "hf", TOKENIZER))
    )
    with server_of(manager, api_key, port) as endpoint:
        yield endpoint


@contextmanager
def server_of(manager, api_key=None, port=0):
    """The HTTP server, on a thread of this process."""
    with (
        listen("127.0.0.1", port, allow_remote=False) as listener,
        HttpServer(create_app(manager, api_key=api_key), listener),
    ):
        endpoint = Endpoint(base_url(listener), api_key or "none")
        endpoint.engine, endpoint.manager = manager.loaded.engine, manager
        try:
            yield endpoint
        finally:
            endpoint.close()
