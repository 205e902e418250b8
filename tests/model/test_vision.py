"""The tower and the positions against transformers' results, and the places that a tower is found in."""

import json
import shutil
from dataclasses import replace
from types import SimpleNamespace

import mlx.core as mx
import numpy as np
import pytest

from clover_serve.chat.images import ImageDecoder, grid
from clover_serve.chat.template import ChatTemplate
from clover_serve.chat.tokenizer import Tokenizer
from clover_serve.core import EngineOptions, ImageRules, ImageSpan
from clover_serve.engine import Engine
from clover_serve.frontend.inputs.messages import ChatFields
from clover_serve.model.positions import lag_at, positions
from clover_serve.model.vision import VisionTower, cut_patches, pixel_values, tanh_gelu
from clover_serve.store.resolve import resolve_mmproj
from clover_serve.util.errors import CloverError
from clover_serve.weights.vision import TowerFiles
from tests.convert.gguf.test_vectors import pack, vector, waves
from tests.support.engine_rig import without_progress
from tests.support.images import data_url, encoded, picture, seeing_model, tower_weights, write_model
from tests.support.serving import wait_for
from tests.support.stack import BACKENDS, CLOVER, QWEN, assert_close, expected, make_request, open_checkpoint


def assert_probe(array, wanted):
    flat = np.array(array).astype(np.float64).flatten()
    assert list(array.shape) == wanted["shape"]
    found = np.linalg.norm(flat), np.sum(flat * waves()[: flat.size])
    assert found == pytest.approx((wanted["norm"], wanted["probe"]), abs=1e-4 * wanted["norm"])


def request_of(case, model, rules):
    urls = iter(data_url(vector(name).read_bytes()) for name in case["images"])
    [message] = case["messages"]
    content = [
        part | {"image_url": next(urls)} if part["type"] == "image" else part for part in message["content"]
    ]
    conversation = ChatFields.model_validate({"messages": [message | {"content": content}]}).as_conversation()
    prompt = ChatTemplate.load(model, Tokenizer.load(model)).encode(conversation, rules=rules)
    images = tuple(ImageSpan(start, ImageDecoder().decode(sent, rules)) for start, sent in prompt.images)
    return make_request(
        prompt.tokens, images=images, max_tokens=8, temperature=0, logprobs=20, ignore_eos=True
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_images_give_what_transformers_gives(backend, tmp_path):
    wanted = expected(vector("expected-vision.json"))
    model = shutil.copytree(pack("qwen35moe-NVFP4-MTP", "exact"), tmp_path / "model")
    limits = {key: wanted[key] for key in ("min_pixels", "max_pixels")}
    (model / "preprocessor_config.json").write_text(json.dumps(limits))
    options = EngineOptions(
        model, kernels=backend, dtype="float32", mmproj=resolve_mmproj(vector(wanted["mmproj"]))
    )
    tower = TowerFiles.find(options, open_checkpoint(model, backend).target).tower()
    (engine := Engine(options)).start()
    try:
        for case in wanted["cases"].values():
            request = request_of(case, model, engine.info.images)
            pictures, length = [span.image for span in request.images], len(request.prompt)
            assert list(request.prompt) == case["ids"]
            assert [[1, 2 * each.rows, 2 * each.columns] for each in pictures] == case["grid_thw"]
            assert positions(request.images, 0, length).tolist() == case["positions_thw"]
            assert -lag_at(request.images, length) == case["rope_delta"]
            pixels = [pixel_values(cut_patches(each, tower.config)[0]) for each in pictures]
            assert_probe(mx.concatenate(pixels), case["pixel_values"])
            assert_probe(mx.concatenate([encoded(tower, each) for each in pictures]), case["image_features"])

            events = []
            engine.submit(request, without_progress(events.append))
            wait_for(lambda events=events: events and events[-1].finish)
            assert [token for event in events for token in event.ids] == case["transformers"]["greedy"]
            steps = [dict(step.top) for event in events for step in event.logprobs]
            tops = zip(steps, case["transformers"]["top5"], strict=True)
            error = max(abs(step[token] - logprob) for step, top in tops for token, logprob in top)
            print(f"{backend}: the largest error of a log-probability is {error:.1e}")
            assert error < 0.002
    finally:
        engine.close()


def test_sizes_follow_the_processor_at_its_real_limits():
    for case in expected(vector("expected-vision.json"))["resize_at_real_limits"]:
        assert [32 * side for side in grid(*case["height_width"], ImageRules(32, 64, 16384))] == case[
            "resized"
        ]


def test_text_after_an_image_goes_on_from_its_longer_side():
    images = [ImageSpan(1, picture(2, 3)), ImageSpan(8, picture(2, 1))]
    whole = [
        [0, 1, 1, 1, 1, 1, 1, 4, 5, 5, 7],
        [0, 1, 1, 1, 2, 2, 2, 4, 5, 6, 7],
        [0, 1, 2, 3, 1, 2, 3, 4, 5, 5, 7],
    ]
    for start in range(11):
        for stop in range(start + 1, 12):
            assert positions(images, start, stop).tolist() == [axis[start:stop] for axis in whole]


def found_in(folder, backend="cpu", model=QWEN, **options):
    return TowerFiles.find(EngineOptions(folder, **options), open_checkpoint(model, backend).target)


def test_every_back_end_and_the_gpu_s_padded_heads_agree():
    image, tower = picture(5, 7), found_in(seeing_model(), "reference").tower()  # two pieces, or one on a GPU
    wanted = encoded(tower, image)
    assert_close(encoded(replace(tower, on_gpu=True), image), wanted)
    assert_close(encoded(found_in(seeing_model()).tower(), image), wanted)


def test_an_mlx_pack_gives_the_tower_of_its_checkpoint(tmp_path):
    weights = tower_weights()
    weights["patch_embed.proj.weight"] = mx.moveaxis(weights["patch_embed.proj.weight"], 1, -1)
    folders = write_model(tmp_path / "pack", weights, "vision_tower."), seeing_model()
    assert mx.array_equal(*(encoded(found_in(folder).tower(), picture(1, 2)) for folder in folders))


def test_a_model_whose_tower_is_absent_or_broken_still_serves_text(tmp_path, caplog):
    assert found_in(QWEN) is None
    assert not caplog.text
    assert found_in(write_model(tmp_path / "broken", tower_weights(out=64))) is None
    assert "merger.linear_fc2.weight has shape" in caplog.text


def test_clover_takes_qwens_tower_with_a_warning_and_drafts_exactly(caplog):
    options = EngineOptions(CLOVER, dtype="float32", mmproj=resolve_mmproj(seeing_model()), context=256)
    (engine := Engine(options)).start()
    assert "accuracy on images is unknown" in caplog.text

    def reply(decode, seed=0):
        events, images = [], (ImageSpan(2, picture(2, 3, seed)),)
        settings = {
            "decode": decode,
            "max_tokens": 12,
            "ignore_eos": True,
            "logprobs": 0 if decode == "causal" else None,
        }
        engine.submit(make_request(range(5, 16), images=images, **settings), without_progress(events.append))
        wait_for(lambda: events and events[-1].finish)
        return [token for event in events for token in event.ids], events[0].logprobs

    try:
        tokens, logprobs = reply("causal")
        assert reply("spec")[0] == tokens
        assert reply("causal", seed=1)[1] != logprobs
    finally:
        engine.close()


def test_a_flag_that_could_have_no_effect_is_refused():
    for cause, folder, options in [
        ("no vision tower", QWEN, {"image_tokens": 9}),
        ("at most this model's 64", seeing_model(), {"image_tokens": 65}),
    ]:
        with pytest.raises(CloverError, match=cause):
            found_in(folder, **options).rules(options.get("image_tokens"), 4096)


def test_the_wrong_gguf_is_refused():
    for wrong in (QWEN / "mmproj.gguf", vector("dflash-BF16.gguf")):
        with pytest.raises(CloverError, match="not a vision tower's file"):
            resolve_mmproj(wrong)
    wider = pack("qwen35moe-Q4_0", "exact")
    with pytest.raises(CloverError, match="for a model of width 128"):
        found_in(wider, model=wider, mmproj=resolve_mmproj(vector("mmproj-BF16.gguf")))


def test_the_activation_that_a_cpu_looks_up_is_the_computed_one():
    x = (3 * mx.random.normal((7, 300), key=mx.random.key(0))).astype(mx.bfloat16)
    assert mx.array_equal(VisionTower.activate(SimpleNamespace(on_gpu=False), x), tanh_gelu(x))
