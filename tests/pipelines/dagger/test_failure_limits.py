"""Planner and simulator failures are each limited to 2% of a stage's episodes, however it is sharded."""

import shutil
from types import SimpleNamespace

import pyarrow as pa
import pytest

from infra.cluster.resources import WorkerPoolSpec
from pipelines.config.loader import load_recipe
from pipelines.core.context import RunContext
from pipelines.core.outputs import SCRATCH_DIRECTORY
from pipelines.core.progress import Progress
from pipelines.dagger import trajectories
from pipelines.dagger.job import DemonstrationsJob
from prospect.errors import ProspectError
from tests.pipelines.miniature_data import write_json
from tests.scene_builders import CASES, PLAIN
from tests.support import load_json

pytestmark = pytest.mark.usefixtures("in_process_workers")

RECORD = load_json(CASES / "twofloor.json")["episodes"][0]
AT_GOAL = RECORD | {
    "scene_id": "good.glb",
    "goals": [{"position": RECORD["start_position"]}],
    "reference_path": [],
}
UNREACHABLE = AT_GOAL | {"goals": [{"position": [50, 0, 50]}]}
IN_CORRUPT_SCENE = AT_GOAL | {"scene_id": "corrupt.glb"}


def record_demonstrations(tmp_path, records):
    """`corrupt.glb` is truncated after the stage's checks, so that only the worker finds it corrupt."""
    episodes = [record | {"episode_id": number} for number, record in enumerate(records)]
    write_json(tmp_path / "own.json", {"episodes": episodes})
    for name in "good.glb", "corrupt.glb":
        shutil.copyfile(PLAIN, tmp_path / name)
    fields = {
        "simulator": {"backend": "builtin"},
        "embodiment": {"camera": {"width": 32, "height": 24}},
        "resources": {"workers": 1, "gpus": 0, "cpus": 1},
        "data": {"own": {"episodes": str(tmp_path / "own.json"), "scenes": str(tmp_path)}},
        "stages": {"expert": {"kind": "demonstrations", "episodes": ["own"]}},
    }
    write_json(tmp_path / "recipe.yaml", fields)
    context = RunContext(load_recipe(str(tmp_path / "recipe.yaml"), []), tmp_path)
    job = DemonstrationsJob.from_stage(context, "expert", context.recipe.stages["expert"])
    assert not context.problems
    (tmp_path / "corrupt.glb").write_bytes(PLAIN.read_bytes()[:100])
    progress = Progress("expert", SimpleNamespace(log_metrics=lambda *_: None, log_artifact=None))
    return job.write_output(tmp_path / "out", WorkerPoolSpec(1, 1, 0), progress)


@pytest.mark.integration
def test_demonstrations_failures_within_stage_limit_are_listed(tmp_path):
    """The 12 failures of each kind are 2% of the stage, and over 4% of a shard."""
    result = record_demonstrations(tmp_path, [UNREACHABLE] * 12 + [IN_CORRUPT_SCENE] * 12 + [AT_GOAL] * 576)
    assert result["outcomes"] == {"stopped": 576, "planner_failure": 12, "simulator_failure": 12}
    assert sorted(int(failure["episode_id"]) for failure in result["planner_failures"]) == list(range(12))
    assert sorted(int(failure["episode_id"]) for failure in result["simulator_failures"]) == [*range(12, 24)]
    assert "the planner failed on episodes" in trajectories.format_trajectory_summary(result)


def test_demonstrations_planner_failures_over_limit_fail_stage(tmp_path):
    with pytest.raises(ProspectError, match="planner found no route in more than 2% of the 100 episodes"):
        record_demonstrations(tmp_path, [UNREACHABLE] * 3 + [AT_GOAL] * 97)
    assert not (tmp_path / "out" / trajectories.TABLE_FILE).exists()


@pytest.mark.integration
def test_demonstrations_over_limit_stop_before_last_shard(tmp_path):
    with pytest.raises(ProspectError, match="planner found no route"):
        record_demonstrations(tmp_path, [UNREACHABLE, AT_GOAL] * 1280)
    assert len(list((tmp_path / "out" / SCRATCH_DIRECTORY).glob("*.parquet"))) < 10


def test_failure_counter_ignores_planner_failures_caused_by_policy(tmp_path):
    failure = {"dataset": "own", "outcome": "planner_failure", "turns": 3}
    records = [failure | {"episode_id": str(count), "expert_turns": count} for count in range(4)]
    counter = trajectories.FailureCounter(tmp_path)
    counter.add_rows(pa.Table.from_pylist(records, trajectories.SCHEMA))
    assert counter.planner_failures == [{"dataset": "own", "episode_id": "3"}]
