"""The macOS workflow's check of real weights, on the trained stand-in."""

import shutil
from argparse import Namespace

from benchmarks import check_model
from tests.support.serving import serve
from tests.support.standin import altered


def test_a_model_passes_against_its_original_and_fails_against_another(
    standin, smollm2, tmp_path, monkeypatch
):
    monkeypatch.setattr(check_model, "PROMPTS", check_model.PROMPTS[:1])
    other = altered(
        shutil.copytree(smollm2, tmp_path / "original"), tmp_path, "config.json", {"rope_theta": 100.0}
    )
    with serve("--model", standin, "--context", 256) as server:

        def verdicts(reference, modes):
            args = Namespace(reference=reference, dtype="auto", tokens=12)
            return [passed for passed, _ in check_model.check_tokens(server.base_url, modes, standin, args)]

        assert verdicts(smollm2, ["causal", "spec", "auto"]) == [True] * 4
        assert verdicts(other, ["causal"]) == [False, False]  # other tokens, and nothing was drafted
