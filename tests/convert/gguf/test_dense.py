"""Dense models, as checkpoints and as `qwen35` GGUFs, against transformers and llama.cpp."""

import mlx.core as mx
import numpy as np
import pytest

from tests.support.dense_models import CASES, PROMPT, write_dense
from tests.support.gguf_files import hub_tensors, imported, pack_values, target_file
from tests.support.paths import ROOT
from tests.support.stack import assert_close, expected, generate, load_decoders, open_checkpoint, run


def assert_as_the_references(folder, case):
    target = open_checkpoint(folder).target
    logits = run(target, target.new_state(256), "prefill", PROMPT, 0).logits[-1]
    references = expected(ROOT / "tests" / "vectors" / "dense-mini.json")[case]
    for top in (references["transformers"], references["llama.cpp"]):
        assert_close((logits - mx.logsumexp(logits))[mx.array(list(map(int, top)))], list(top.values()))


@pytest.mark.parametrize("case", CASES)
def test_a_checkpoint_and_its_ggufs_give_the_references_results(tmp_path, case):
    """Newer converters fuse DeltaNet's projections in pairs."""
    assert_as_the_references(folder := write_dense(tmp_path / "hub", case), case)
    for fused in (False, True):
        pack = imported(tmp_path / str(fused), *target_file(folder, fused=fused))
        assert_as_the_references(pack, case)
        values = pack_values(pack)
        for name, wanted in hub_tensors(folder).items():  # the MTP head's too
            np.testing.assert_allclose(values[name], wanted, atol=3e-7, err_msg=name)


def test_an_imported_head_drafts_and_the_model_samples_as_advised(tmp_path):
    metadata, tensors = target_file(write_dense(tmp_path / "hub", "2-tied"))
    copies = {
        f"blk.4.nextn.{name}.weight": tensors["token_embd.weight"]
        for name in ("embed_tokens", "shared_head_head")
    }
    decoders = load_decoders(imported(tmp_path, metadata, tensors | copies))
    causal, drafted = (
        generate(decoders, PROMPT, decode=mode, draft_width=3, max_tokens=8, seed=1)
        for mode in ("causal", "mtp")
    )
    assert drafted.tokens == causal.tokens and drafted.drafted > 0
    assert (
        decoders.defaults.sampling.temperature,
        decoders.defaults.sampling_without_thinking.temperature,
    ) == (
        0.6,
        0.7,
    )
