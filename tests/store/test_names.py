"""Which of a repository's files a name asks for."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from clover_serve.store.names import NAMED_MODELS, Reference, mmproj_source, short_form
from clover_serve.util.errors import CloverError

SPLIT = ["BF16/M-BF16-00001-of-00002.gguf", "BF16/M-BF16-00002-of-00002.gguf"]
FILES = [
    *(
        "README.md",
        "config.json",
        "M-Q4_K.gguf",
        "M-Q4_K_M.gguf",
        "M.IQ4_XS.gguf",
        "M-F16.gguf",
        *reversed(SPLIT),
    ),
    *("mmproj-F16.gguf", "M-DFlash-BF16.gguf", "M-Q5_0.gguf", "M-UD-Q5_0.gguf", "M-Q8_0-00002-of-00003.gguf"),
    "../M-Q2_K.gguf",
]


def choose(text, role="model", files=FILES):
    return Reference.parse(text).choose(files, role)


@pytest.mark.parametrize(
    ("quant", "role", "files"),
    [
        ("Q4_K", "model", ["M-Q4_K.gguf"]),
        ("q4_k_m", "model", ["M-Q4_K_M.gguf"]),
        ("IQ4_XS@v1", "model", ["M.IQ4_XS.gguf"]),
        ("F16", "model", ["M-F16.gguf"]),
        ("BF16", "model", SPLIT),
        (SPLIT[1], "model", SPLIT),
        ("BF16", "drafter", ["M-DFlash-BF16.gguf"]),
        ("M-Q5_0.gguf", "model", ["M-Q5_0.gguf"]),
    ],
)
def test_a_type_picks_one_file_or_all_its_parts(quant, role, files):
    assert choose(f"a/b:{quant}", role) == files


def test_a_repository_with_one_model_needs_no_type():
    assert choose("a/b", files=["x.gguf", "mmproj.gguf", "SHA256SUMS", "run.py"]) == ["x.gguf", "SHA256SUMS"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a/b", "several GGUF files. Give a/b:QUANT"),
        ("a/b:Q5_0", "one of: M-Q5_0, M-UD-Q5_0."),
        ("a/b:Q2_K", "no GGUF file for Q2_K"),
        ("a/b:Q8_0", "lacks some parts"),
    ],
)
def test_an_unclear_choice_is_left_to_the_user(text, words):
    with pytest.raises(CloverError, match=words):
        choose(text)


@pytest.mark.parametrize("text", ["hf.co/a/b", "HF.co/a/b:latest", "https://huggingface.co/a/b/tree/main"])
def test_a_repository_may_be_written_as_model_cards_do(text):
    assert short_form(text) == "a/b"


@pytest.mark.parametrize(
    ("text", "file"),
    [("a/b", "mmproj-M-BF16"), ("a/b:f16@v1", "mmproj-F16"), ("a/b:mmproj-F16.gguf", "mmproj-F16")],
)
def test_a_tower_is_chosen_by_type_or_by_name(text, file):
    assert choose(mmproj_source(Reference.parse(text)), files=[*FILES, "mmproj-M-BF16.gguf"]) == [
        f"{file}.gguf"
    ]


def test_every_name_but_the_demo_is_a_repository():
    assert all(
        Reference.parse(each.source)
        for name, row in NAMED_MODELS.items()
        if name != "demo"
        for each in (row.pack, row.drafter)
        if each
    )


@given(st.lists(st.lists(st.sampled_from(["a", "..", "/", ".", ".gguf", ".json", "\n", ".py"])).map("".join)))
def test_no_listing_leads_outside_the_snapshot_or_to_code(names):
    for extra in (["a.gguf"], ["config.json", "a.safetensors"]):
        try:
            chosen = choose("a/b", files=list({*names, *extra}))
        except CloverError:
            continue
        assert not any(
            name.startswith("/") or ".." in name.split("/") or name.endswith("py") for name in chosen
        )
