"""Embeddings in both protocols, through the real worker: on a stand-in for the library, and on the library itself."""

import base64
import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import ollama
import openai
import pytest

from clover_serve.frontend.embedding import Embedder
from clover_serve.util.errors import CloverError
from tests.support.scripted_engine import chat
from tests.support.serving import wait_for

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
LIBRARY = '''
import os, pathlib, time
import numpy as np

class SentenceTransformer:
    """A word is a token, and a vector counts the letters a, b and c in the first four."""

    max_seq_length = 4

    def __init__(self, name, device, trust_remote_code):
        assert name == "letters" and not trust_remote_code, "No such model"
        print("Libraries chatter.")

    def tokenizer(self, text, verbose):
        return {"input_ids": text.split()}

    def encode(self, texts, truncate_dim=None, **_):
        if texts == ["crash"]:
            os._exit(1)
        if texts == ["wait"]:
            (flag := pathlib.Path(__file__).with_name("waiting")).touch()
            while flag.exists():
                time.sleep(0.01)
        if isinstance(texts, str):
            return np.ones(3)
        counts = np.array([[" ".join(text.split()[:4]).count(c) for c in "abc"[:truncate_dim]] for text in texts])
        return counts / np.linalg.norm(counts, axis=1, keepdims=True)
'''


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    folder = tmp_path_factory.mktemp("library")
    (folder / "sentence_transformers.py").write_text(LIBRARY)
    return folder


@pytest.fixture
def embedding(server, library, monkeypatch):
    monkeypatch.syspath_prepend(library)
    monkeypatch.setenv("PYTHONPATH", str(library), os.pathsep)
    with closing(Embedder("letters")) as embedder:
        monkeypatch.setattr(server.manager, "embedder", embedder)
        yield server


def test_both_protocols_give_the_same_vectors_and_name_the_model(embedding):
    texts, wanted = ["aaa bbbb", "c"], [[0.6, 0.8, 0], [0, 0, 1]]
    for options in ({}, {"encoding_format": "float"}):
        reply = embedding.client.embeddings.create(model="any", input=texts, **options)
        np.testing.assert_allclose([each.embedding for each in reply.data], wanted, rtol=1e-6)
        assert (reply.model, reply.usage.prompt_tokens) == ("letters", 3)
    client = ollama.Client(embedding.base_url.removesuffix("/v1"), trust_env=False)
    np.testing.assert_allclose(client.embed("any", texts).embeddings, wanted, rtol=1e-6)
    assert client.embeddings("any", "c").embedding == [0, 0, 1]
    assert client.embed("any", "a c", dimensions=2).embeddings == [[1, 0]]


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/v1/embeddings", {"input": ["a", "a a a a b"]}, "input[1] is too long: 5 tokens > 4"),
        ("/api/embed", {"input": "a a a a b", "truncate": False}, "too long"),
        ("/v1/embeddings", {"input": [[1, 2]]}, "check_embedding_ctx_length"),
        ("/v1/embeddings", {"input": []}, "at least 1"),
        ("/v1/embeddings", {"input": "a", "dimensions": 4}, "at most 3"),
    ],
)
def test_what_cannot_be_embedded_whole_is_refused(embedding, path, body, cause):
    refusal = embedding.http.post(path, json=body)
    assert refusal.status_code == 400 and cause in refusal.text


def test_ollamas_route_cuts_a_long_text(embedding):
    reply = embedding.http.post("/api/embed", json={"input": "a a a a b"}).json()
    assert (reply["embeddings"], reply["prompt_eval_count"]) == ([[1, 0, 0]], 4)


def test_replies_go_on_while_many_embeddings_wait_and_a_crash_costs_one_request(embedding, library):
    def embed(text):
        return embedding.http.post("/api/embed", json={"input": text}).status_code

    with ThreadPoolExecutor(50) as pool:
        first = pool.submit(embed, "wait")
        wait_for((library / "waiting").exists)
        behind = pool.map(embed, "a" * 49)
        assert all(chat(embedding).choices[0].message.content == "Hi." for _ in range(5)) and not first.done()
        (library / "waiting").unlink()
    assert {first.result(), *behind} == {200}
    assert [embed("crash"), embed("a")] == [503, 200]


def test_a_model_that_cannot_be_loaded_is_named(embedding):
    with pytest.raises(CloverError, match="other could not be loaded: No such model"):
        Embedder("other").start()


def test_without_a_model_the_flag_is_named(server):
    with pytest.raises(openai.NotFoundError, match="--embedding-model"):
        server.client.embeddings.create(model="any", input="a")


def test_minilms_vectors_are_the_mean_of_its_hidden_states():
    pytest.importorskip("sentence_transformers", reason="needs the extra `embeddings`")
    from transformers import AutoModel, AutoTokenizer

    texts = ["Bees make honey.", "def add(a, b):\n    return a + b", "Grüße 🚀 " * 300]
    tokenizer, network = AutoTokenizer.from_pretrained(MINILM), AutoModel.from_pretrained(MINILM)
    with closing(Embedder(MINILM)) as embedder:
        vectors = embedder.embed(texts, truncate=True).vectors
    for text, vector in zip(texts, vectors, strict=True):
        inputs = tokenizer(text, truncation=True, max_length=256, return_tensors="pt")
        wanted = network(**inputs).last_hidden_state[0].mean(0).detach().numpy()
        assert np.frombuffer(base64.b64decode(vector), "<f4") @ wanted / np.linalg.norm(wanted) > 0.999
