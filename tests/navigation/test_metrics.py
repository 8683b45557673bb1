import math

import pytest

from navigation.episodes import read_episodes
from navigation.metrics import average_metrics, compute_episode_metrics, compute_ndtw, count_collisions
from tests.support import DATA, STOP, get_public_path, load_json

HABITAT_METRIC_NAMES = {
    "ne": "distance_to_goal",
    "sr": "success",
    "spl": "spl",
    "osr": "oracle_success",
    "ndtw": "ndtw_exact",
    "sdtw": "sdtw_exact",
}
LINE = [(0.0, 0.0, 0.0), (1.0, 0.0, 0.0)]


def test_episode_metrics_reference_runs_match_habitat():
    runs = load_json(DATA / "habitat/runs.json.gz")["runs"]
    ground_truths = {name: load_json(DATA / f"habitat/gt_{name}.json.gz") for name in ("r2r", "rxr")}
    assert len(runs) == 200
    for run in runs:
        reference = ground_truths[run["settings"]][str(run["episode_id"])]["locations"]
        actual = compute_episode_metrics(
            run["positions"], run["distances_to_goal"], run["actions"][-1] == STOP, reference, 3.0
        )
        assert actual == pytest.approx(
            {name: run["metrics"][habitat_name] for name, habitat_name in HABITAT_METRIC_NAMES.items()},
            abs=2e-5,
        )


def test_ndtw_real_traces_match_reference_mean():
    files = get_public_path("r2r/v1-3/val_unseen.json.gz"), get_public_path("r2r/v1-3/val_unseen_gt.json.gz")
    references = {episode.id: episode.locations for episode in read_episodes(*files)}
    traces = load_json(get_public_path("results/agent_positions_val_unseen.json.gz"))
    scores = [compute_ndtw(trace, references[key], 3.0) for key, trace in traces.items()]
    assert sum(scores) / 420 == pytest.approx(0.542946, abs=1e-6)


def test_success_at_exact_threshold_is_zero():
    assert [
        compute_episode_metrics(LINE, [4.0, distance], True, [], 3.0)["sr"] for distance in (2.999, 3.0)
    ] == [1, 0]


def test_spl_immediate_stop_at_goal_is_one():
    assert compute_episode_metrics(LINE[:1], [0.0], True, [], 3.0)["spl"] == 1


def test_average_metrics_unreachable_goal_fails_and_is_excluded_from_ne():
    unreachable = compute_episode_metrics(LINE, [math.inf] * 2, True, [], 3.0)
    reached = compute_episode_metrics(LINE, [1.0, 0.5], True, [], 3.0)
    assert average_metrics([unreachable, reached]) == {
        "ne": 0.5,
        "sr": 0.5,
        "spl": 0.5,
        "osr": 0.5,
        "ndtw": None,
        "sdtw": None,
    }


def test_count_collisions_reference_runs_match_habitat():
    runs = load_json(DATA / "habitat/runs.json.gz")["runs"]
    counts = [count_collisions(run["positions"], run["actions"], 0.25) for run in runs]
    assert counts == [sum(run["collided"]) for run in runs]
    assert sum(counts) == 3913
