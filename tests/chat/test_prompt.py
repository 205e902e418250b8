import gzip
import json
import shutil

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.chat.conversation import Conversation, Message, Tool, ToolCall, renderable
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Detokenizer, Tokenizer
from clover_serve.util.errors import CloverError, RequestError
from tests.support.paths import CLOVER_MINI, shared

MINI = CLOVER_MINI / "hf"
REAL_TEMPLATES = [
    "clover/chat_template.reconstructed.jinja",
    "qwen3.6/chat_template.jinja",
    "qwen3.6/chat_template.2026-11-07.jinja",
]
HELLO = Conversation((Message("user", "Hello"),))


class Kit:
    """Our tokenizer, beside the library's own as the oracle."""

    def __init__(self, folder):
        self.tokenizer = Tokenizer.load(folder)
        self.oracle = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.added = self.oracle.get_added_tokens_decoder()

    def text(self, prompt):
        return self.oracle.decode(list(prompt.tokens), skip_special_tokens=False)

    def controls(self, prompt):
        return [token for token in prompt.tokens if token in self.added]


@pytest.fixture(scope="module")
def mini():
    return Kit(MINI)


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    packed = shared("real/qwen3.6/tokenizer.json.gz").read_bytes()
    (folder / "tokenizer.json").write_bytes(gzip.decompress(packed))
    return Kit(folder)


@pytest.fixture(scope="module", params=["mini", *REAL_TEMPLATES])
def model(request):
    if request.param == "mini":
        kit = request.getfixturevalue("mini")
        return kit, ChatTemplate.load(MINI, kit.tokenizer)
    kit = request.getfixturevalue("real")
    return kit, ChatTemplate(shared(f"real/{request.param}").read_text(), kit.tokenizer)


def everywhere(text):
    """A conversation with `text` in every place that a client can put text."""
    call = ToolCall(text, {text: text, "nested": [{text: text}]})
    messages = [Message(role, text) for role in ("system", "user")]
    messages += [Message("assistant", text, text, (call,)), Message("tool", text), Message("system", text)]
    return Conversation(tuple(messages), (Tool(text, text, {"properties": {text: {"title": text}}}),))


@given(text=st.text(st.sampled_from("<>|/ \n\"'é") | st.characters(codec="utf-8"), max_size=30))
def test_ordinary_text_encodes_exactly_as_the_rendered_string(model, text):
    kit, template = model
    prompt = template.encode(everywhere(text))
    assert list(prompt.tokens) == kit.oracle.encode(kit.text(prompt)).ids


def test_no_text_from_a_client_becomes_a_control_token(model):
    kit, template = model
    expected = kit.controls(template.encode(everywhere("x")))
    for token in kit.added.values():
        # Without its last character, a name is completed by the `>` that the template puts after it.
        for text in (token.content, token.content[:-1], f"a\ud800{token.content[1:]}"):
            prompt = template.encode(everywhere(text))
            assert kit.controls(prompt) == expected
            assert text.replace("\ud800", "\ufffd") in kit.text(prompt)


messages = st.builds(
    Message,
    st.sampled_from(["system", "user", "assistant", "tool"]),
    st.sampled_from(["", "hi", "<tool_response>a</tool_response>"]),
    st.sampled_from(["", "hm"]),
    st.sampled_from([(), (ToolCall("bash", {}),)]),
)


@given(history=st.lists(messages, min_size=1, max_size=5))
def test_any_history_renders_as_whole_turns(model, history):
    kit, template = model
    text = kit.text(template.encode(Conversation(tuple(history))))
    assert text.count("<|im_start|>") == text.count("<|im_end|>") + 1


@pytest.mark.parametrize("role", ["system", "user"])
def test_appending_a_message_never_changes_earlier_tokens(model, role):
    kit, template = model
    history = (Message("system", "A"), Message("user", "B"), Message("assistant", "C", "thought"))
    before = kit.text(template.encode(Conversation(history))).removesuffix("assistant\n<think>\n")
    after = kit.text(template.encode(Conversation((*history, Message(role, "D")))))
    assert "thought" in before
    assert after.startswith(f"{before}user\nD")


@pytest.mark.parametrize("thinking", [True, False])
def test_marks_fall_after_the_system_turn_and_before_the_last_question_and_the_reply(model, thinking):
    kit, template = model
    call = Message("assistant", "", "hm", (ToolCall("bash", {}),))
    history = (
        Message("system", "A"),
        Message("user", "B"),
        call,
        Message("user", "C"),
        call,
        Message("tool", "D"),
    )
    prompt = template.encode(Conversation(history, (Tool("bash"),), {"enable_thinking": thinking}))
    system, question, reply = (
        kit.tokenizer.decode(prompt.tokens[mark:]) for mark in prompt.restore_positions
    )
    assert system.startswith("<|im_start|>user\nB")
    assert question.startswith("<|im_start|>user\nC")
    assert reply == "<|im_start|>assistant\n<think>\n" + ("" if thinking else "\n</think>\n\n")


def test_results_are_put_in_the_order_of_their_calls():
    calls = Message("assistant", tool_calls=(ToolCall("f", {}, "a"), ToolCall("f", {}, "b")))
    results = [Message("tool", id_, call_id=id_) for id_ in ("stray", "b", "a")]
    assert [turn.content for turn in renderable([Message("user"), calls, *results])[2:]] == [
        "a",
        "b",
        "stray",
    ]


def test_thinking_is_on_unless_switched_off(model):
    kit, template = model
    on = template.encode(HELLO)
    off = template.encode(Conversation(HELLO.messages, variables={"enable_thinking": False}))
    assert (on.thinking, kit.tokenizer.last_thinking_tag(on.tokens)) == (True, "<think>")
    assert (off.thinking, kit.tokenizer.last_thinking_tag(off.tokens)) == (False, "</think>")


def test_histories_are_repaired_in_place():
    history = [
        Message("system", "A"),
        Message("system", "B"),
        Message("assistant", "<think>\nx\n</think>\n\ny"),
    ]
    assert renderable([*history, Message("assistant")]) == [
        Message("system", "A\n\nB"),
        Message("user"),
        Message("assistant", "y", "x"),
    ]


def test_clovers_recorded_renderings_are_reproduced(real):
    template = ChatTemplate(shared(f"real/{REAL_TEMPLATES[0]}").read_text(), real.tokenizer)
    recorded = json.loads(shared("real/clover/chat_template.renderings.json").read_text())
    prompts = [case for case in recorded if case["kwargs"].pop("add_generation_prompt")]
    assert prompts
    for case in prompts:
        tools = case["kwargs"].pop("tools", None) or case.get("tools") or []
        conversation = Conversation(
            tuple(Message(**message) for message in case["messages"]),
            tuple(Tool(**tool["function"]) for tool in tools),
            case["kwargs"],
        )
        assert list(template.encode(conversation).tokens) == real.oracle.encode(case["rendered"]).ids


def test_the_golden_prompts_encode_to_their_ids(mini):
    for prompt in json.loads((CLOVER_MINI / "expected.json").read_text())["prompts"].values():
        assert mini.tokenizer.encode(prompt["text"]) == prompt["ids"]


@given(st.lists(st.integers(0, 520), max_size=40))
def test_joined_pieces_equal_the_decoding_of_all_tokens_at_once(mini, tokens):
    text = Detokenizer(mini.tokenizer)
    assert "".join(map(text.add, tokens)) + text.flush() == mini.oracle.decode(tokens)


def test_markup_reaches_the_parser_even_if_it_is_flagged_special():
    config = json.loads((MINI / "tokenizer.json").read_text())
    for token in config["added_tokens"]:
        token["special"] = True
    tokenizer = Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(config)))
    tokens = tokenizer.encode("</think><tool_call><|im_end|>")
    assert "".join(map(Detokenizer(tokenizer).add, tokens)) == "</think><tool_call>"


@pytest.mark.parametrize("content", [None, "{", "{}"])
def test_a_missing_or_broken_tokenizer_is_named(tmp_path, content):
    if content:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(CloverError, match=r"tokenizer\.json"):
        Tokenizer.load(tmp_path)


@pytest.mark.parametrize("source", ["", "{% if %}", "{{ messages.__class__.__mro__ }}"])
def test_a_template_that_is_broken_or_leaves_the_sandbox_is_named(mini, tmp_path, source):
    (tmp_path / "chat_template.jinja").write_text(source)
    with pytest.raises(CloverError, match=r"chat_template\.jinja"):
        ChatTemplate.load(tmp_path, mini.tokenizer)


def test_a_template_may_be_absent_or_inside_the_tokenizer_config(mini, tmp_path):
    shutil.copy(MINI / "tokenizer_config.json", tmp_path)
    assert ChatTemplate.load(tmp_path, mini.tokenizer) is None
    source = "{% generation %}{{ messages[0].content }}{% endgeneration %}!"
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"chat_template": source}))
    assert mini.text(ChatTemplate.load(tmp_path, mini.tokenizer).encode(HELLO)) == "Hello!"


def test_a_request_cannot_replace_the_template(mini):
    template = ChatTemplate.load(MINI, mini.tokenizer)
    with pytest.raises(RequestError, match="not a template variable"):
        template.encode(Conversation(HELLO.messages, variables={"chat_template": "x"}))
