"""The real server, engine and prefix cache, on a tiny model that a grammar holds to a script."""

import json
import shutil
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from llguidance import LLMatcher

from clover_serve.api.address import listen
from clover_serve.api.app import create_app
from clover_serve.api.server import HttpServer
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions, Request, Timings, Tokens
from clover_serve.engine import Engine
from clover_serve.frontend.manager import ModelManager
from clover_serve.frontend.model import LoadedModel
from random_pack import folders, plan, text
from tests.support.paths import CLOVER_MINI

CONTEXT = 70_000
TINY = {
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "full_attention_interval": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 64,
    "shared_expert_intermediate_size": 64,
}


def write_mini_model(folder):
    shutil.copytree(CLOVER_MINI / "hf", folder)
    config = json.loads((folder / "config.json").read_text())
    folders.write_json(folder / "config.json", config | {"max_position_embeddings": CONTEXT})


def write_qwen_model(folder, qwen):
    """Random weights behind the tokenizer and the template in the folder `qwen`."""
    text.write_text_files(folder, text.read_tokenizer(qwen), (qwen / "chat_template.jinja").read_text())
    folders.write_model(folder, plan.model_config(2) | TINY, seed=0)


@dataclass
class Turn:
    request: Request
    prompt: str
    timings: Timings | None = None


class ScriptedEngine(Engine):
    """`script` maps the text of a prompt to the text of its reply."""

    def __init__(self, options, tokenizer):
        super().__init__(options)
        self.tokenizer = tokenizer
        self.script = None
        self.turns = []

    def submit(self, request, listener):
        turn = Turn(request, b"".join(map(self.tokenizer.spelling, request.prompt)).decode())
        self.turns.append(turn)

        def note(event):
            if isinstance(event, Tokens):
                turn.timings = event.timings
            listener(event)

        reply = self.tokenizer.encode(self.script(turn.prompt))
        grammar = LLMatcher.grammar_from_lark("start: " + " ".join(f"<[{token}]>" for token in reply))
        return super().submit(replace(request, grammar=grammar, matcher=None), note)


@contextmanager
def scripted_model(folder, api_key):
    """Yields the server's address and its engine."""
    tokenizer = Tokenizer.load(folder)
    engine = ScriptedEngine(EngineOptions(folder, decode="causal", context=CONTEXT), tokenizer)
    engine.start()
    manager = ModelManager(LoadedModel("scripted", engine, tokenizer, ChatTemplate.load(folder, tokenizer)))
    with (
        closing(engine),
        listen("127.0.0.1", 0, allow_remote=False) as port,
        HttpServer(create_app(manager, api_key=api_key), port) as server,
    ):
        yield server.url, engine
