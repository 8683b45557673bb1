"""The `rl` benchmark's baseline must train on valid rollouts, or the comparison means nothing."""

import pytest

from benchmarks.ranks import run_on_ranks
from benchmarks.rl import compare_updates
from tests.model.tiny import TinyModel
from tests.pipelines.rl.tiny_rl import build_spec


@pytest.mark.long
def test_baseline_samples_with_the_probabilities_that_training_computes(tmp_path):
    tiny = TinyModel(window=2)
    tiny.save_checkpoint(tmp_path / "start")
    spec = build_spec(tiny.config, tmp_path / "start", tmp_path, steps=2, minibatches=1, oversampling=1)
    (figures,) = run_on_ranks(1, compare_updates, spec)
    assert figures["baseline_groups"] > 0
    assert figures["baseline_kl_old"] < 1e-8
    assert figures["kl_old"] < 1e-8
