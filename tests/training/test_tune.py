"""`tune-drafter`, from the command line to the installed folder."""

import fcntl
import json
import shutil
import signal
import weakref
from types import SimpleNamespace

import mlx.core as mx
import pytest

from clover_serve.cli import main
from clover_serve.engine import startup
from clover_serve.engine.startup.warmup import Warmup
from clover_serve.store.tuned import tuned_drafter
from clover_serve.training import batches
from clover_serve.training.fit import Trainer
from clover_serve.training.scratch import train_drafter
from clover_serve.training.teacher import Example, Teacher
from tests.support.stack import DFLASH, generate, load_decoders
from tests.training.conftest import RING, forget_tuning


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    """Small passes, and no warm-up at each of the many loads."""
    monkeypatch.setattr(batches, "BLOCKS_PER_PASS", 16)
    monkeypatch.setattr(startup, "check_kernels", lambda decoders: [])
    monkeypatch.setattr(Warmup, "seconds", lambda *args: 1.0)
    handler = signal.getsignal(signal.SIGTERM)
    yield
    signal.signal(signal.SIGTERM, handler)


@pytest.fixture
def tune(tmp_path, home, model, drafter):
    data = tmp_path / "prompts.txt"
    data.write_text("".join(f"Question {number}\n" for number in [*range(10), 0, 1, 2]))
    words = ["tune-drafter", "--model", model, "--drafter", drafter, "--data", data, "--max-tokens", 12]
    words += ["--rank", 4, "--epochs", 4, "--learning-rate", 0.1]
    return lambda *more: main([str(word) for word in (*words, *more)])


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def spy(monkeypatch, owner, name, stop_at=None):
    """Collects each call's first argument. The call numbered `stop_at` meets Ctrl-C."""
    calls, method = [], getattr(owner, name)

    def watched(self, *args):
        calls.append(args[0] if args else None)
        if len(calls) == stop_at:
            raise KeyboardInterrupt
        return method(self, *args)

    monkeypatch.setattr(owner, name, watched)
    return calls


def served(model, drafter):
    decoders = load_decoders(model, drafter=drafter, dtype="auto")
    return generate(decoders, [7, RING[2]], max_tokens=21, decode="dflash", draft_width=4)


def test_a_better_drafter_is_installed_and_an_interrupted_run_ends_the_same(
    tune, model, drafter, home, monkeypatch, capsys
):
    original = contents(drafter)
    trained, measured = spy(monkeypatch, Teacher, "record"), spy(monkeypatch, Teacher, "tokens_per_cycle")
    steps = spy(monkeypatch, Trainer, "step")
    assert tune() == 0
    installed = tuned_drafter(model, drafter)
    assert f"--drafter {installed}" in capsys.readouterr().out
    assert (
        measured[0] == measured[1] and len({*trained, *measured[0]}) == len(trained) + len(measured[0]) == 10
    )
    assert contents(drafter) == original
    assert [path.name for path in (home / "tuning").iterdir()] == ["lock"]
    before, after = served(model, drafter), served(model, installed)
    assert after.tokens == before.tokens
    assert after.cycles < before.cycles / 2

    unbroken, total = contents(installed), len(steps)
    forget_tuning()
    trained, steps = spy(monkeypatch, Teacher, "record", 3), spy(monkeypatch, Trainer, "step", 5)
    assert [tune(), tune()] == [130, 130]
    assert tuned_drafter(model, drafter) is None
    assert tune() == 0
    assert (len(trained), len(steps)) == (6 + 1, total + 1)  # only what was interrupted is done twice
    assert contents(installed) == unbroken

    # Tuning again starts from the installed drafter, and must beat it.
    capsys.readouterr()
    assert tune("--epochs", 0.1, "--learning-rate", 1e-9) == 0
    score = json.loads(unbroken["tuning.json"])["after"]
    assert f"{score:.2f} before, {score:.2f} after (+0.0%).\nThat is no better" in capsys.readouterr().out
    assert contents(installed) == unbroken


def test_the_target_is_unloaded_before_training_and_divergence_installs_nothing(
    tune, model, drafter, monkeypatch, capsys
):
    targets, warm_up, step = [], startup.warm_up, Trainer.step
    monkeypatch.setattr(
        startup, "warm_up", lambda decoders: (targets.append(weakref.ref(decoders.target)), warm_up(decoders))
    )

    def checked(self):
        assert [target() for target in targets] == [None]
        return step(self)

    monkeypatch.setattr(Trainer, "step", checked)
    assert tune("--learning-rate", 1e38) == 1
    assert "Use a lower --learning-rate" in capsys.readouterr().err
    assert tuned_drafter(model, drafter) is None


def test_what_can_be_refused_is_refused_before_the_target_loads(
    tune, drafter, home, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(startup, "load", None)

    def refusal(*flags):
        assert tune(*flags) == 1
        return capsys.readouterr().err.splitlines()[-1]

    assert "no drafter to tune" in refusal("--drafter", "none")
    assert "is not a DFlash2 drafter" in refusal("--drafter", DFLASH)
    (tmp_path / "bad.jsonl").write_text(
        '{"prompt": "a"}\n{"prompt": "b", "chat_template_kwargs": {"tools": 1}}'
    )
    assert "bad.jsonl, line 2: 'tools' is not a template variable" in refusal(
        "--data", tmp_path / "bad.jsonl"
    )

    packed = shutil.copytree(drafter, tmp_path / "packed")
    tensors = mx.load(str(drafter / "model.safetensors"))
    tensors["fc.weight"], tensors["fc.scales"], tensors["fc.biases"] = mx.quantize(tensors["fc.weight"])
    mx.save_safetensors(str(packed / "model.safetensors"), tensors)
    assert "is quantized" in refusal("--drafter", packed)

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "of disk space" in refusal()
    with (home / "tuning" / "lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert "Another tune-drafter is running" in refusal()
    monkeypatch.setenv("CLOVER_HOME", str(tmp_path / "bad.jsonl"))
    assert "set CLOVER_HOME" in refusal()


def test_a_drafter_is_trained_from_random_weights_on_given_replies(model, drafter, drafter_config, tmp_path):
    examples = [
        Example((number, RING[number % 5]), tuple(RING * 4)[number % 5 + 1 :]) for number in range(17)
    ]
    train_drafter(model, drafter_config, examples, tmp_path, epochs=1)
    assert served(model, tmp_path).cycles < served(model, drafter).cycles / 2
