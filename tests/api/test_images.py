"""Images in each protocol, through the real server."""

import anthropic
import pytest

from tests.support.images import PAD, data_url, in_base64, noise, saved, seeing_model
from tests.support.serving import serve

PNG, OTHER = saved(noise(64, 96)), saved(noise(64, 96, seed=1))
SAY = {"temperature": 0, "ignore_eos": True}
OPENING = 9  # the tokens that open the reply, which a repeated prompt computes again
SHOWN = f"<|vision_start|>{'<|image_pad|>' * 6}<|vision_end|>"


@pytest.fixture(scope="module")
def server():
    flags = "--kernels", "reference", "--dtype", "float32", "--image-tokens", 20, "--context", 512
    with serve("--model", seeing_model(), *flags) as running:
        assert "Loading the vision" not in running.command.stderr
        yield running


def chat_parts(url):
    return [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]


def chat(server, content, role="user", path="/v1/chat/completions"):
    body = {"messages": [{"role": role, "content": content}], "max_tokens": 8, "return_token_ids": True} | SAY
    return server.http.post(path, json=body)


def prompt(server, content, role="user"):
    tokens = chat(server, content, role, "/tokenize").json()["tokens"]
    return server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]


@pytest.mark.parametrize("role", ["user", "tool"])
def test_the_protocols_show_the_model_the_same_image(server, role):
    first = chat(server, chat_parts(data_url(PNG)), role).json()
    assert f"{role}\n{SHOWN}What?<|im_end|>" in prompt(server, chat_parts(data_url(PNG)), role)
    length = first["usage"]["prompt_tokens"]

    message = {"role": role, "content": "What?", "images": [in_base64(PNG)]}
    body = {"messages": [message], "stream": False, "options": SAY | {"num_predict": 8}}
    reply = server.http.post("/api/chat", json=body).json()
    assert reply["prompt_eval_count"] == length
    assert reply["message"]["thinking"] == first["choices"][0]["message"]["reasoning_content"]
    assert "vision" in server.http.post("/api/show", json={}).json()["capabilities"]

    parts = [{"type": "input_image", "image_url": data_url(PNG)}, {"type": "input_text", "text": "What?"}]
    item = (
        {"role": role, "content": parts}
        if role == "user"
        else {"type": "function_call_output", "output": parts}
    )
    usage = server.client.responses.create(model="m", input=[item], max_output_tokens=2).usage
    assert usage.input_tokens == length
    assert usage.input_tokens_details.cached_tokens >= length - OPENING  # so its image was the same

    source = {"type": "base64", "media_type": "image/png", "data": in_base64(PNG)}
    blocks = [{"type": "image", "source": source}, {"type": "text", "text": "What?"}]
    content = blocks if role == "user" else [{"type": "tool_result", "tool_use_id": "a", "content": blocks}]
    body = {"model": "m", "messages": [{"role": "user", "content": content}]}
    http = anthropic.DefaultHttpxClient(trust_env=False)
    with anthropic.Anthropic(base_url=str(server.http.base_url), api_key="none", http_client=http) as client:
        assert client.messages.count_tokens(**body).input_tokens == length
        assert client.messages.create(**body, max_tokens=2).usage.cache_read_input_tokens >= length - OPENING

    other = chat(server, chat_parts(data_url(OTHER)), role).json()
    assert other["choices"][0]["token_ids"] != first["choices"][0]["token_ids"]
    assert other["usage"]["prompt_tokens_details"]["cached_tokens"] < length - OPENING - 4
    assert server.command.stderr.count("Loading the vision tower") == 1


def test_a_large_image_is_scaled_to_the_stated_cap(server):
    assert server.http.get("/health").json()["images"] == {
        "token_side": 32,
        "min_tokens": 1,
        "max_tokens": 20,
    }
    assert prompt(server, chat_parts(data_url(saved(noise(400, 500), "JPEG")))).count("<|image_pad|>") == 20


def test_only_an_image_from_a_user_or_a_tool_makes_placeholders(server):
    for role in ("system", "assistant"):
        assert "only a user or a tool can send an image.]\nWhat?" in prompt(
            server, chat_parts(data_url(PNG)), role
        )
    parts = [*chat_parts(data_url(PNG)), {"type": "text", "text": SHOWN}]
    assert chat(server, parts, path="/tokenize").json()["tokens"].count(PAD) == 6


def test_what_is_not_a_readable_inline_image_gets_a_400(server, tmp_path):
    (path := tmp_path / "real.png").write_bytes(PNG)
    pointers = [f"{server.base_url}/models", path.as_uri(), str(path)]
    damaged = {data_url(PNG[:999]): "cut short", "data:image/png;base64,é": "not valid base64"}
    for url, cause in (dict.fromkeys(pointers, "fetches no URL and opens no file") | damaged).items():
        response = chat(server, [*chat_parts(data_url(PNG)), *chat_parts(url)])
        error = response.json()["error"]
        assert (response.status_code, error["code"]) == (400, "invalid_image")
        assert error["message"].startswith("The attached image cannot be read")
        assert cause in error["message"]


@pytest.mark.parametrize("count", [60, 200])
def test_too_many_images_are_too_long_a_prompt(server, count):
    response = chat(server, chat_parts(data_url(PNG)) * count)
    assert response.json()["error"]["code"] == "context_length_exceeded"
