"""An evaluation of R2R val-unseen's size on 8 workers with overlap, against the lockstep of release 0.3.1.

The rollout loop, sharding, scoring and Ray workers are the product's. The agent and the simulators are timed
fakes. `--root` names a directory with `val_unseen.json.gz` and its `_gt` file, to use their lengths.
"""

import argparse
import functools
import os
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any, cast

import pyarrow as pa

from benchmarks import timed_rollouts as timed
from infra.cluster.connection import connect_cluster
from infra.cluster.resources import WorkerPoolSpec
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.evaluation import Evaluate
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.core.progress import Progress
from pipelines.eval.scoring import score_rollouts
from pipelines.rollout import worker
from pipelines.rollout.episode import RolloutConfig
from prospect.embodiment import Embodiment

WORKER_COUNT = 8
BASELINE_SIMULATOR_COUNT = 2
SEED = 0


class TimedWorker(worker.RolloutWorker):
    """A worker with timed fakes. Its configuration's `checkpoint` is a directory used as a barrier."""

    def _start_simulator(self) -> Any:
        return timed.TimedSimulator()

    def _load_agent(self) -> Any:
        assert self._config.checkpoint
        timed.wait_for_workers(self._config.checkpoint, os.getpid(), WORKER_COUNT)
        return timed.TimedAgent()


class TimedOverlappedWorker(TimedWorker, worker.OverlappedRolloutWorker):
    """A `TimedWorker` that overlaps simulation with inference."""

    def _warm_up_agent(self) -> None:
        time.sleep(timed.WARM_UP_SECONDS)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    episodes_path = Path(arguments.root, "val_unseen.json.gz") if arguments.root else None
    tasks = timed.build_tasks(episodes_path, SEED)
    pool = start_cluster()
    table, metrics = run_evaluation(TimedOverlappedWorker, worker.sort_by_scene(tasks), pool)
    baseline_table, baseline = run_evaluation(
        TimedWorker, worker.shuffle_tasks(tasks, 0), pool, BASELINE_SIMULATOR_COUNT
    )
    if worker.order_rows(table, tasks) != worker.order_rows(baseline_table, tasks):
        raise SystemExit("The product and the baseline gave different rows.")
    return {
        "lengths": "R2R val-unseen's" if episodes_path else "drawn from R2R val-unseen's statistics",
        "episodes": len(tasks),
        "workers": WORKER_COUNT,
        "agent_step_ms": 1000 * timed.AGENT_STEP_SECONDS,
        "agent_stream_ms": 1000 * timed.AGENT_STREAM_SECONDS,
        "render_ms": 1000 * timed.RENDER_SECONDS,
        "action_ms": 1000 * timed.ACTION_SECONDS,
        "scene_load_seconds": timed.SCENE_LOAD_SECONDS,
        **metrics,
        **{f"baseline_{name}": value for name, value in baseline.items()},
        "speedup": baseline["rollout_seconds"] / metrics["rollout_seconds"],
    }


def start_cluster() -> WorkerPoolSpec:
    """Connect to Ray, and return a pool of `WORKER_COUNT` workers that share one CPU."""
    # The workers import this package, which is not installed.
    import_paths = [str(Path(__file__).parents[1]), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, import_paths))
    connect_cluster()
    return WorkerPoolSpec(WORKER_COUNT, 1 / WORKER_COUNT, 0)


def run_evaluation(
    worker_type: type[worker.RolloutWorker],
    tasks: Sequence[EpisodeTask],
    pool: WorkerPoolSpec,
    simulator_count: int | None = None,
) -> tuple[pa.Table, dict[str, float]]:
    """Roll out `tasks` on `pool`, and return the result rows and the metrics that the stage logs."""
    stage = Evaluate(kind="eval", episodes="", checkpoint="", simulators=simulator_count)
    embodiment = Embodiment()
    metrics = dict[str, float]()
    stage_log = SimpleNamespace(log_metrics=lambda values, _step: metrics.update(values), log_artifact=None)
    with (
        tempfile.TemporaryDirectory() as barrier_directory,
        tempfile.TemporaryDirectory() as output_directory,
    ):
        worker_config = worker.RolloutWorkerConfig(
            stage,
            RolloutConfig(timed.MAX_STEPS),
            SimulatorSettings(),
            embodiment,
            Path(barrier_directory),
            functools.partial(score_rollouts, stage, embodiment.step),
            len(tasks),
        )
        progress = Progress("rollouts", cast(Any, stage_log))
        shards = worker.run_rollouts(
            worker_config, tasks, Path(output_directory), pool, progress, None, worker_type
        )
        table = pa.concat_tables(shards)
    del metrics["episodes_per_second"]  # It includes the time to start processes.
    return table, metrics
