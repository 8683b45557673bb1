"""What trajectories store besides their labels, and the statistics that a `dagger` stage derives from it."""

from types import SimpleNamespace

import pytest

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.tables import read_table
from navigation.expert import ExpertSettings
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.progress import Progress
from pipelines.dagger import trajectories
from pipelines.dagger.agreement import measure_agreement
from pipelines.dagger.job import DaggerJob
from pipelines.data.proposals import is_premature_stop
from pipelines.rollout.episode import RolloutConfig
from prospect.embodiment import Embodiment
from tests.pipelines.dagger.test_labels import HOUSE, TASKS, run_policy
from tests.pipelines.miniature_data import write_json
from tests.scene_builders import CASES, PLAIN
from tests.support import DATA, FORWARD, LEFT, STOP, load_json

CONFIG = RolloutConfig(500, ExpertSettings())
NEW_COLUMNS = ["proposed", "is_expert_turn", "goal_distances"]


@pytest.fixture(scope="module")
def simulator():
    with Simulator.start(SimulatorSettings(backend="builtin"), Embodiment(), render=False) as simulator:
        simulator.load(HOUSE)
        yield simulator


@pytest.fixture(scope="module")
def demonstration(simulator):
    return run_policy(simulator, TASKS[0], CONFIG)


def measure_shards(directory, shards):
    trajectories.finalize_trajectories(directory, shards)
    return measure_agreement(directory / trajectories.TABLE_FILE)


@pytest.mark.parametrize(
    ("proposal", "label", "expected"),
    [
        ((STOP,), (FORWARD,) * 4, True),
        ((STOP,), (FORWARD, STOP), True),
        ((LEFT, STOP), (FORWARD, STOP), False),
        ((FORWARD, STOP), (STOP,), False),
        ((FORWARD,) * 4, (FORWARD,) * 4, False),
    ],
)
def test_is_premature_stop_compares_stop_indices(proposal, label, expected):
    assert is_premature_stop(proposal, label) == expected


def test_store_trajectories_keeps_proposal_that_expert_replaced(simulator, demonstration, tmp_path):
    proposals = [(STOP,), *demonstration.labels[1:]]
    rollout = run_policy(simulator, TASKS[0], CONFIG, proposals)
    row, expert_row = trajectories.store_trajectories(tmp_path, [rollout, demonstration]).to_pylist()
    assert row["proposed"] == list(map(list, proposals))
    assert row["executed"] == row["expert"] == expert_row["executed"]
    assert row["is_expert_turn"] == [True, *[False] * (row["turns"] - 2), True]
    assert (expert_row["proposed"], set(expert_row["is_expert_turn"])) == (None, {True})


def test_store_trajectories_goal_distances_equal_evaluation_at_each_frame(simulator, demonstration, tmp_path):
    evaluation = run_policy(simulator, TASKS[0], RolloutConfig(500), demonstration.executed)
    (row,) = trajectories.store_trajectories(tmp_path, [demonstration]).to_pylist()
    assert row["goal_distances"] == pytest.approx([*evaluation.distances[:-1:4], evaluation.distances[-1]])
    assert row["goal_distances"][-1] < CONFIG.expert.goal_radius


def test_store_trajectories_at_step_limit_truncates_every_column(simulator, demonstration, tmp_path):
    rollout = run_policy(simulator, TASKS[0], CONFIG, [(LEFT,) * 4] * 125)
    (row,) = trajectories.store_trajectories(tmp_path, [rollout]).to_pylist()
    turn_count = len(demonstration.executed)
    assert [len(row[name]) for name in NEW_COLUMNS] == [turn_count, turn_count, turn_count + 1]


def test_measure_agreement_counts_mismatches_and_both_stop_errors(simulator, demonstration, tmp_path):
    labels = demonstration.labels
    premature_stops = [(STOP,), (labels[1][0], STOP)]
    missed_stop = (labels[-1][0] % 3 + 1,) * 4
    policies = labels, [*premature_stops, *labels[2:-1], missed_stop]
    rollouts = [run_policy(simulator, TASKS[0], CONFIG, proposals) for proposals in policies]
    turn_count = 2 * len(labels)
    assert measure_shards(tmp_path, [trajectories.store_trajectories(tmp_path, rollouts)]) == {
        "trajectories": 2,
        "turns": turn_count,
        "agreement": (turn_count - 3) / turn_count,
        "first_action_agreement": (turn_count - 2) / turn_count,
        "premature_stops": 2,
        "premature_stop_rate": 2 / turn_count,
        "trajectories_with_premature_stop": 1,
        "expert_stops": 2,
        "missed_stops": 1,
    }


def test_finalize_trajectories_shard_of_release_0_5_gets_null_columns(simulator, demonstration, tmp_path):
    shard = trajectories.store_trajectories(
        tmp_path, [run_policy(simulator, TASKS[0], CONFIG, demonstration.labels)]
    )
    old_shard = shard.drop_columns(NEW_COLUMNS)
    assert measure_shards(tmp_path, [old_shard]) is None
    statistics = measure_shards(tmp_path, [old_shard, shard])
    assert (statistics["trajectories"], statistics["agreement"]) == (1, 1)
    (row,) = shard.to_pylist()
    assert read_table(tmp_path / trajectories.TABLE_FILE).to_pylist() == [
        row | dict.fromkeys(NEW_COLUMNS),
        row,
    ]


@pytest.mark.integration
@pytest.mark.parametrize("expert_share", [0.5, 1])
@pytest.mark.usefixtures("in_process_workers")
def test_dagger_job_result_attributes_stops_to_expert(tmp_path, expert_share):
    record = load_json(CASES / "twofloor.json")["episodes"][0]
    at_goal = {
        "scene_id": PLAIN.name,
        "goals": [{"position": record["start_position"]}],
        "reference_path": [],
    }
    write_json(tmp_path / "own.json", {"episodes": [record | at_goal]})
    stage = {"kind": "dagger", "episodes": "own", "checkpoint": str(DATA / "checkpoint")}
    recipe = Recipe(
        simulator={"backend": "builtin"},
        resources={"workers": 1, "gpus": 0, "cpus": 1},
        data={"own": {"episodes": str(tmp_path / "own.json"), "scenes": str(PLAIN.parent)}},
        stages={"dagger": stage | {"expert_share": expert_share}},
    )
    job = DaggerJob.from_stage(RunContext(recipe, tmp_path), "dagger", recipe.stages["dagger"])
    progress = Progress("dagger", SimpleNamespace(log_metrics=lambda *_: None, log_artifact=None))
    result = job.write_output(tmp_path / "out", WorkerPoolSpec(1, 1, 0), progress)

    has_policy = expert_share < 1
    line = job.format_summary(result)
    assert result["outcomes"] == {"stopped_by_expert": 1}
    assert (result["policy"] and result["policy"]["expert_stops"]) == (1 if has_policy else None)
    assert ("agreed with the expert" in line) == has_policy
    assert line.endswith("only the expert stops, so success is not measured")
    del result["policy"]  # As in a manifest of release 0.5.0.
    assert "agreed" not in job.format_summary(result)
