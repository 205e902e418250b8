"""The bundled model, through the engine: what it gets right, and how well each mode drafts."""

import json
from dataclasses import replace

import pytest

from benchmarks import width_policy
from benchmarks.demo_accuracy import MODES, Chat, unseen
from clover_serve.chat.conversation import Message, Tool, ToolCall
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.store.names import DEMO
from tests.support.stack import load_decoders
from tools.demo import tasks
from tools.demo.vocabulary import TEMPLATE, build_vocabulary

MODEL, DRAFTER = DEMO / "model", DEMO / "drafter"
PROBLEMS = [exchange for task in tasks.TASKS for exchange in unseen(task, 5, seed=2)]


@pytest.fixture(scope="module")
def chat():
    chat = Chat(MODEL, DRAFTER)
    yield chat
    chat.engine.close()


@pytest.fixture(scope="module")
def answers(chat):
    """`dflash` goes first: a prompt that another mode has cached holds nothing for its drafter to read."""
    decoders = ("dflash", "causal", "spec", "diffusion")
    return {mode: [chat.answer(exchange, **MODES[mode]) for exchange in PROBLEMS] for mode in decoders}


def messages(answers):
    return [answer.message for answer in answers]


def ask(chat, *history, tools=()):
    turns = tuple(Message("user", turn) if isinstance(turn, str) else turn for turn in history)
    return chat.answer(tasks.Exchange("", "", turns, Message("assistant"), tools)).message


def share_right(replies):
    return sum(reply == exchange.reply for reply, exchange in zip(replies, PROBLEMS, strict=True)) / len(
        PROBLEMS
    )


def test_it_is_small():
    assert sum(path.stat().st_size for path in DEMO.rglob("*") if path.is_file()) <= 6_000_000


def test_it_answers_unseen_problems(answers):
    assert all(exchange.unseen for exchange in PROBLEMS)
    assert share_right(messages(answers["causal"])) >= 0.9


@pytest.mark.parametrize("mode", ["dflash", "spec"])
def test_speculation_gives_the_same_replies_at_three_tokens_a_cycle_on_every_task(answers, mode):
    assert messages(answers[mode]) == messages(answers["causal"])
    for task in tasks.TASKS:
        counts = [a.timings for a, e in zip(answers[mode], PROBLEMS, strict=True) if e.task == task]
        assert sum(c.predicted_n - 1 for c in counts) >= 3 * sum(c.cycles for c in counts), task


def test_diffusion_is_mostly_right_at_two_tokens_a_pass(answers):
    counts = [answer.timings for answer in answers["diffusion"]]
    assert share_right(messages(answers["diffusion"])) >= 0.7
    assert sum(c.predicted_n for c in counts) >= 2 * sum(c.cycles for c in counts)


@pytest.mark.parametrize(
    ("request_", "reply"),
    [
        ("Who are you?", tasks.IDENTITY),
        ("Sort: pear, fig, apple", "Sorted: apple, fig, pear"),
        ("Reverse: red green blue", "Reversed: blue, green, red"),
        ("Add 128 and 367", "The sum is 495."),
        ("Replace cat with dog: the cat sat on the mat", "Replaced: the dog sat on the mat"),
        ("Write a haiku about GPUs, in German.", tasks.MENU),
    ],
)
def test_it_does_what_its_menu_offers_alone_and_after_the_menu(chat, request_, reply):
    assert ask(chat, request_).content == reply
    assert ask(chat, "Hello", ask(chat, "Hello"), request_).content == reply


@pytest.mark.parametrize(("name", "key"), [("get_weather", "city"), ("fetchForecast", "location")])
def test_it_calls_the_declared_tool_and_uses_the_result(chat, name, key):
    schema = {"type": "object", "properties": {"unit": {}, key: {"type": "string"}}, "required": [key]}
    tools, question = (Tool(name, "The weather now.", schema),), "What is the weather in Paris?"
    call = ask(chat, question, tools=tools)
    assert call.tool_calls == (ToolCall(name, {key: "Paris"}),)
    report = json.dumps({"temperature": 21})
    assert (
        ask(chat, question, call, Message("tool", report), tools=tools).content == f"The tool says: {report}"
    )


def test_an_agents_long_prompt_gets_the_menu(chat):
    [exchange] = unseen("other", 1, "agent")
    answer = chat.answer(
        replace(exchange, messages=(exchange.messages[0], Message("user", "Fix the failing test.")))
    )
    assert answer.timings.prompt_n > 4000
    assert answer.message.content == tasks.MENU


@pytest.mark.parametrize("schema", [None, {}, {"properties": {}}, {"required": 3}, {"properties": {"a": 1}}])
def test_the_template_takes_any_tool(chat, schema):
    exchange = replace(PROBLEMS[0], tools=(Tool("probe", None, schema),))
    assert (
        "probe("
        in b"".join(map(chat.tokenizer.spelling, chat.template.encode(exchange.conversation).tokens)).decode()
    )


def test_any_text_encodes_without_loss():
    text, tokenizer = "Apple  APPLE\tapples, naïve 数字 12 😀\r\n\n\n<function=x> ", Tokenizer.load(MODEL)
    assert b"".join(map(tokenizer.spelling, tokenizer.encode(text))).decode() == text


def test_the_script_still_makes_the_bundled_tokenizer_and_template():
    assert json.loads(build_vocabulary().tokenizer.to_str()) == json.loads(
        (MODEL / "tokenizer.json").read_text()
    )
    assert TEMPLATE.read_text() == (MODEL / "chat_template.jinja").read_text()


def test_the_torch_model_that_is_trained_gives_the_products_logits(tmp_path):
    torch = pytest.importorskip("torch", reason="only training the demo needs PyTorch")
    from tools.demo import pack, torch_model

    torch.manual_seed(0)
    vocabulary = build_vocabulary()
    model = torch_model.TorchModel(vocabulary)
    for parameter in model.parameters():  # some start at zero, which would hide a mistake in their use
        parameter.data += 0.05 * torch.randn_like(parameter)
    assert pack.check(model, vocabulary, tmp_path) <= pack.TOLERANCE


def test_auto_is_within_three_percent_of_the_best_fixed_width():
    decoders = load_decoders(MODEL, drafter=DRAFTER, dtype="auto")
    recordings = width_policy.record_all(decoders, MODEL, "dflash", count=3, temperature=0.6)
    assert width_policy.margin(width_policy.rates(decoders, recordings, dead_share=0.5)) > -0.03


def test_the_replay_teaches_the_policy(monkeypatch):
    graded = []
    monkeypatch.setattr(
        width_policy.WidthPolicy, "learn", lambda _, confidence, depth, right: graded.append(right)
    )
    decoders = load_decoders(MODEL, drafter=DRAFTER, dtype="auto")
    width_policy.rates(decoders, width_policy.record_all(decoders, MODEL, "dflash", 1, 0.6), dead_share=0.5)
    assert any(graded)
