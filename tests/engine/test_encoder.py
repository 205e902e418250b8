"""Requests with images through drafting, batching, the caches and a shortage of memory."""

import itertools
import shutil
from dataclasses import replace
from functools import cache

import mlx.core as mx
import pytest

from clover_serve.core import EngineOptions, Failed, Image, ImageSpan
from clover_serve.engine import encoder
from clover_serve.engine.engine import Engine
from clover_serve.engine.job import Job
from clover_serve.model.batch import SegmentInputs
from clover_serve.model.segment import PrefillLimits, Segment
from clover_serve.model.state import int32
from clover_serve.model.vision import VisionTower
from clover_serve.weights.vision import TowerFiles
from tests.engine.test_metal_path import on_metal
from tests.support.engine_rig import Call, Rig, ask, text
from tests.support.images import END, PAD, START, picture, seeing_model
from tests.support.stack import QWEN, assert_close, load_decoders, resampled

CAT, DOG, WIDE = picture(3, 4, seed=1), picture(3, 4, seed=2), picture(6, 9, seed=3)


def showing(*pieces, tokens=6, **settings):
    prompt, images = [], []
    for piece in pieces:
        if isinstance(piece, Image):
            images.append(ImageSpan(len(prompt) + 1, piece))
            piece = [START, *[PAD] * piece.tokens, END]
        prompt += piece
    return ask(prompt, tokens, images=tuple(images), logprobs=0, **settings)


class Seeing(Rig):
    def __init__(self, decoders=None, chunk=128, **options):
        super().__init__("qwen", decoders=decoders, **options)
        self.scheduler.plan = replace(self.plan, prefill=PrefillLimits(chunk, 10**9))
        files = TowerFiles.find(EngineOptions(seeing_model()), self.decoders.target)
        self.encoder = self.scheduler.runner.encoder = encoder.EncoderRunner(files)

    def finished(self, *requests):
        calls = [self.send(request) for request in requests]
        self.drain()
        return calls

    def run(self, *requests):
        for call in (calls := self.finished(*requests)):
            assert_as_alone(call)
        return calls[-1]


def scores(call):
    return [step.chosen for event in call.events for step in event.logprobs]


@cache
def alone(request):
    """Cold, undrafted, and with the whole prompt in one chunk."""
    [call] = Seeing(chunk=1024).finished(resampled(request, decode="causal", draft_width=None))
    return call


def assert_as_alone(call):
    assert call.tokens == alone(call.request).tokens
    assert scores(call) == pytest.approx(scores(alone(call.request)), abs=1e-3)


@pytest.fixture
def encodings(monkeypatch):
    """The pictures that the tower has been started on."""
    seen, encode = [], VisionTower.encode
    monkeypatch.setattr(VisionTower, "encode", lambda self, each: seen.append(each) or encode(self, each))
    return seen


@pytest.fixture
def short_turns(monkeypatch):
    """The tower takes one piece in each step."""
    monkeypatch.setattr(encoder, "TURN_SECONDS", 0)
    monkeypatch.setattr(encoder, "monotonic", itertools.count().__next__)


def test_decoding_stands_where_a_prefill_of_the_same_tokens_would():
    request = showing(text(9), WIDE, text(5), temperature=0)
    *reply, last = alone(request).tokens
    prefilled = alone(resampled(replace(request, prompt=(*request.prompt, *reply)), max_tokens=1))
    assert prefilled.tokens == [last]
    assert scores(prefilled) == pytest.approx(scores(alone(request))[-1:], abs=1e-3)


@pytest.mark.parametrize("pipelined", [False, True])
def test_drafts_company_and_chunks_that_cut_an_image_change_nothing(pipelined):
    Seeing(chunk=40, pipelined=pipelined).run(
        showing(text(30), WIDE, CAT, text(50), tokens=12, decode="dflash", draft_width=8),
        showing(text(20, seed=1), tokens=12),
        showing(DOG, text(3), DOG, tokens=12, decode="auto"),
    )


def test_the_cache_tells_images_apart_and_none_is_encoded_twice(encodings):
    rig, before, after = Seeing(), text(80), text(10, seed=1)
    cat, dog = (replace(showing(before, each, after), restore_positions=(80, 100)) for each in (CAT, DOG))
    assert cat.prompt == dog.prompt
    calls = [rig.finished(request)[0] for request in (cat, dog, cat, showing(after, DOG))]
    assert [call.timings.cache_n for call in calls] == [0, 80, 100, 0]
    assert encodings == [CAT, DOG]
    assert scores(calls[0]) != pytest.approx(scores(calls[1]), abs=1e-2)
    for call in calls:
        assert_as_alone(call)


@pytest.mark.parametrize("position", [30, 70])
def test_a_point_within_or_after_an_image_is_lent_and_restored(position):
    rig = Seeing()
    requests = [
        showing(text(9), WIDE, text(20), text(80, seed), restore_positions=(position,)) for seed in (1, 2)
    ]
    donor = rig.send(requests[0])
    while not (rig.scheduler.running and donor.job.entry.points):
        rig.step()
    assert rig.run(requests[1]).timings.cache_n == position
    assert rig.run(showing(text(9), WIDE, text(20), text(5, 4))).timings.cache_n >= position
    assert_as_alone(donor)


def test_a_restart_resumes_after_the_image_without_the_tower(tmp_path, encodings):
    request = showing(text(9), WIDE, text(9))
    rig = Seeing(disk=tmp_path)
    [call] = rig.finished(request)
    rig.close()
    follow_up = replace(request, prompt=(*request.prompt, *call.tokens, *text(7)))
    rig = Seeing(disk=tmp_path)
    [call] = rig.finished(follow_up)
    assert (call.timings.prompt_n, encodings, rig.encoder.nbytes([])) == (8, [WIDE], 0)
    assert_as_alone(call)

    other = Call(rig.decoders, follow_up)
    rig.scheduler.add(Job(other.job.request, other.hear, b"another tower"))
    rig.drain()
    assert other.timings.cache_n == 0
    rig.close()


def test_others_decode_while_the_tower_works(short_turns):
    rig = Seeing()
    talker = rig.send(showing(text(5), tokens=40, decode="causal"))
    looker = rig.send(showing(WIDE))
    rig.step(7)
    assert (len(talker.tokens), looker.tokens) == (7, [])
    looker.job.cancel()
    rig.step()
    assert not rig.encoder.encoded
    rig.run(showing(CAT))
    assert_as_alone(talker)


@pytest.mark.parametrize("steps", [2, 10, 14])
def test_a_request_that_is_preempted_and_loses_everything_resumes_rightly(steps, short_turns):
    rig = Seeing(chunk=40)
    calls = [
        rig.send(showing(text(5), tokens=30, decode="causal")),
        rig.send(showing(WIDE, text(9), tokens=12)),
    ]
    rig.step(steps)
    whole = rig.plan.sequences
    rig.budget(rig.plan.states(1) + calls[0].job.entry.kv.capacity * rig.plan.footprint.token)
    rig.step()
    assert (rig.scheduler.stats.preemptions, rig.scheduler.stats.cached_bytes, rig.encoder.nbytes([])) == (
        1,
        0,
        0,
    )
    rig.budget(whole)
    rig.drain()
    for call in calls:
        assert_as_alone(call)


def test_the_tower_evicts_the_cache_or_says_that_it_cannot_fit():
    rig = Seeing()
    rig.run(showing(text(200)))
    needed = rig.plan.states(1) + 256 * rig.plan.footprint.token + rig.encoder.nbytes([CAT])
    rig.budget(needed - 1)
    [call] = rig.finished(showing(CAT))
    assert isinstance(call.events[0], Failed)
    assert "short of holding the vision tower" in call.events[0].message

    rig.run(showing(text(200)))
    assert rig.cache.nbytes
    rig.budget(needed)
    call = rig.send(showing(CAT))
    rig.step()
    assert rig.scheduler.stats.cached_bytes == 0 < rig.scheduler.stats.live_bytes <= needed
    rig.drain()
    assert_as_alone(call)


def test_the_engine_keeps_room_for_the_tower_and_its_largest_image(monkeypatch):
    monkeypatch.setattr("clover_serve.engine.startup.warm_up", lambda decoders: None)
    engine = Engine(EngineOptions(seeing_model(), image_tokens=WIDE.tokens))
    engine.start()
    try:
        assert engine._scheduler.plan.tower > engine._scheduler.runner.encoder.nbytes([WIDE]) > 0
    finally:
        engine.close()


def test_the_metal_kernels_take_the_positions_after_an_image(monkeypatch):
    monkeypatch.setattr("clover_serve.weights.vision.on_gpu", lambda: True)
    Seeing(on_metal(QWEN, context=1024)).run(showing(text(3), CAT, text(3), tokens=3))


@pytest.mark.skipif(not shutil.which("g++"), reason="on a CPU, mx.compile needs g++")
def test_what_was_compiled_for_text_serves_after_an_image():
    target = load_decoders(QWEN, "reference").target
    kernels, heads = target.kernels, target.layers[-1].mixer.heads
    projected = mx.random.normal((2, 12 * 64), key=mx.random.key(0))

    def turned(part):
        return kernels.split_heads(projected, part.position, heads)[0] + part.length

    def part_with(lag):
        state = replace(target.new_state(256), length=int32(5), lag=lag)
        return SegmentInputs.of(Segment(target, state, "decode", int32(1, 2), 5), target.config)

    text_only = part_with(0)
    assert text_only.position is text_only.length  # so text pays no launch
    kernels.compiling = True
    for part in (text_only, part_with(3)):
        assert_close(kernels.compiled(turned)(part), turned(part))
    assert kernels.traces == 1
