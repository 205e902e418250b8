"""Chat templates in the forms that people publish."""

import json

import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.chat.conversation import Conversation, Message, Tool
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.frontend.inputs.messages import ChatFields
from clover_serve.util.errors import CloverError
from tests.support.images import MARKERS, RULES, data_url, noise, saved
from tests.support.stack import CLOVER, QWEN

TOKENIZER = Tokenizer.load(CLOVER)
SOURCE = (CLOVER / "chat_template.jinja").read_text()
HELLO = Conversation((Message("user", "Hello"),))
WITH_TOOLS = Conversation(HELLO.messages, (Tool("bash"),))
FOR_TOOLS = "{{ tools[0].function.name }}"


def load(folder, files, file=None):
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return ChatTemplate.load(folder, TOKENIZER, file and folder / file)


def named(**templates):
    return {"chat_template": [{"name": name, "template": source} for name, source in templates.items()]}


ADDED = SOURCE.replace(r"'<|im_end|>\n'", r"eos_token + '\n'").encode()
PRINTED = SOURCE.replace(r"{{- '<|im_end|>\n' -}}", r"{{ eos_token }}{{ '\n' }}").encode()


@pytest.mark.parametrize(
    ("files", "file"),
    [
        ({"chat_template.jinja": ADDED, "tokenizer_config.json": {"eos_token": "<|im_end|>"}}, None),
        (
            {
                "chat_template.jinja": PRINTED,
                "special_tokens_map.json": {"eos_token": {"content": "<|im_end|>"}},
            },
            None,
        ),
        ({"tokenizer_config.json": named(rag="x", default=SOURCE)}, None),
        ({"tokenizer_config.json": {}, "chat_template.json": {"chat_template": SOURCE}}, None),
        (
            {"chat_template.jinja": b"{% if %}", "own.txt": SOURCE.replace("\n", "\r\n").encode("utf-8-sig")},
            "own.txt",
        ),
        ({"own.jinja": SOURCE.encode("utf-16")}, "own.jinja"),
        ({"own.json": {"chat_template": SOURCE}}, "own.json"),
    ],
)
def test_every_form_gives_the_same_prompt(tmp_path, files, file):
    assert load(tmp_path, files, file).encode(WITH_TOOLS) == ChatTemplate(SOURCE, TOKENIZER).encode(
        WITH_TOOLS
    )


@pytest.mark.parametrize(
    "files",
    [
        {"tokenizer_config.json": named(default=SOURCE, tool_use=FOR_TOOLS)},
        {
            "chat_template.jinja": SOURCE.encode(),
            "additional_chat_templates/tool_use.jinja": FOR_TOOLS.encode(),
        },
    ],
)
def test_a_template_for_tools_serves_only_requests_with_tools(tmp_path, files):
    template = load(tmp_path, files)
    assert TOKENIZER.decode(template.encode(WITH_TOOLS).tokens) == "bash"
    assert template.encode(HELLO) == ChatTemplate(SOURCE, TOKENIZER).encode(HELLO)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no file"),
        (b"<html></html>", "does not write the messages"),
        (b"\xff{{", "utf-8"),
        (b" ", "empty"),
    ],
)
def test_a_file_that_is_no_template_is_refused(tmp_path, content, words):
    with pytest.raises(CloverError, match=words):
        load(tmp_path, {"t": content} if content else {}, "t")


MARKED = ChatTemplate(
    "{% set enable_thinking = '<|think_off|>' not in messages[0].content %}"
    + SOURCE.replace("{{ c }}", "{{ c | replace('<|think_off|>', '') }}"),
    TOKENIZER,
)


def test_a_templates_own_marker_reaches_it():
    prompt = MARKED.encode(Conversation((Message("system", "Be brief.<|think_off|>"), *HELLO.messages)))
    plain = Conversation(
        (Message("system", "Be brief."), *HELLO.messages), variables={"enable_thinking": False}
    )
    assert prompt == ChatTemplate(SOURCE, TOKENIZER).encode(plain)
    assert not prompt.thinking


@given(
    st.lists(
        st.sampled_from(["<|think_off|>", "<|im_end|>", "<", "<|im_", "end|>", "|im_start|>", "<think>"])
    )
)
def test_no_marker_lets_a_control_token_through(pieces):
    def controls(text):
        prompt = MARKED.encode(Conversation((Message("system", "x"), Message("user", text))))
        return list(filter(TOKENIZER.is_control, prompt.tokens))

    assert controls("".join(pieces)) == controls("x")


def test_a_template_for_text_alone_is_given_images_inside_the_text():
    full = tokenizers.Tokenizer.from_file(str(QWEN / "tokenizer.json"))
    full.add_special_tokens(MARKERS)
    tokenizer = Tokenizer(full)
    image = {"type": "image_url", "image_url": data_url(saved(noise(32, 64)))}
    message = {"role": "user", "content": [image, {"type": "text", "text": "<|image_pad|>?"}]}
    conversation = ChatFields.model_validate({"messages": [message]}).as_conversation()
    prompt = ChatTemplate("{{ messages[0].content + '!' }}", tokenizer).encode(conversation, rules=RULES)
    assert list(filter(tokenizer.is_control, prompt.tokens)) == [500, 502, 502, 501]
    assert tokenizer.decode(prompt.tokens[4:]).strip() == "<|image_pad|>?!"
