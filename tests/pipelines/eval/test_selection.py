"""How an evaluation names and flags a checkpoint that validation chose."""

from pipelines.data.training_data import EpisodeKey, SceneKey, TrainingData
from pipelines.eval.job import format_metrics
from pipelines.eval.names import label_checkpoints
from pipelines.eval.overlap import compute_overlap
from pipelines.eval.results import METRICS, EpisodeResult, EvalResult

KEYS = {name: EpisodeKey.from_episode(name, SceneKey("checksum"), (0, 0, 0)) for name in ("a", "b")}


def compute_metrics(training_data):
    overlap = compute_overlap(training_data, [(name, "scene", key) for name, key in KEYS.items()])
    episodes = [EpisodeResult(name, dict.fromkeys(METRICS, 0.0), scene="scene") for name in KEYS]
    return EvalResult("eval", episodes, overlap=overlap).compute_metrics()


def test_metrics_flag_episodes_that_chose_checkpoint():
    metrics = compute_metrics(TrainingData(selection=TrainingData.from_episodes([KEYS["a"]])))
    assert (metrics["selection_overlap"], metrics["training_overlap"]["episodes"]) == (1, 0)
    assert "1 of these episodes were used to choose" in format_metrics(metrics)
    assert "WARNING" not in format_metrics(compute_metrics(TrainingData()))


def test_label_checkpoints_keeps_stage_of_best_and_whole_references():
    names = ["train1", "/root/train2/best", "models:/agent/3"]
    assert label_checkpoints(names) == ["train1", "train2/best", "agent/3"]
