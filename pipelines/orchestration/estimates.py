"""`prospect plan`: every check that `run` makes, and an estimate of each stage's size and cost."""

import contextlib
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import Any, TypedDict

from infra.storage.files import get_scratch_directory
from infra.storage.paths import get_s3_path
from model.card import Card
from model.cost import CostModel
from pipelines.config.stages.train import MAX_DEFAULT_OPTIMIZER_BYTES
from pipelines.core.context import RunContext
from pipelines.core.job import Job
from pipelines.core.outputs import Product
from pipelines.core.reuse import find_output_problems
from pipelines.dagger.job import DaggerJob
from pipelines.data.frame_datasets import DatasetSize, FrameDataset
from pipelines.eval.job import EvalJob
from pipelines.orchestration.hardware import DiskUsage, Machine, check_fit, detect_machine
from pipelines.orchestration.job_registry import add_jobs, list_distinct_problems
from pipelines.orchestration.reuse_plan import plan_reuse
from pipelines.orchestration.rl_cost import RlCost
from pipelines.orchestration.training_memory import TrainingMemory
from pipelines.rl.job import RlJob
from pipelines.teacher_cache.job import CacheJob
from pipelines.train.base_job import OptimizationJob
from pipelines.train.export import ExportJob
from pipelines.train.job import TrainJob
from pipelines.train.snapshots import MAX_SNAPSHOT_COUNT
from pipelines.train.spec import count_steps
from prospect.errors import InputError

TFLOPS = 400
ASSUMPTIONS = (
    f"These are estimates from operation counts, for a GPU that sustains {TFLOPS} TFLOP/s. "
    "They leave out simulation, the optimizer, communication and waiting for data. "
    "Memory counts tensors only, so leave a few GB for each worker. "
    "Disk counts latents, checkpoints and snapshots, but not recorded frames."
)


class Estimate(TypedDict, total=False):
    """The estimated size and cost of one stage. A key is absent if it does not apply to the stage."""

    samples: int
    """The number of episodes, trajectories, conversations, frames, training samples or rollouts."""
    steps: int
    cache_bytes: int
    gpu_bytes: int
    """The peak memory of each GPU, in the worst micro-batch."""
    host_bytes: int
    """The host memory of all workers together."""
    checkpoint_bytes: int
    """The size of the stage's checkpoint and its `exports` and `best`, without the frozen spatial encoder."""
    snapshot_bytes: int
    """The size of one snapshot. Three exist at the peak, and none once the stage has finished."""
    optimizer_bytes: int
    """The size of the optimizer state that the finished output keeps."""
    disk_bytes: int
    """The peak disk usage of the stage's latents, checkpoints and snapshots."""
    gpu_hours: float
    published: str


def build_plan(context: RunContext) -> dict[str, Any]:
    """Check the recipe of `context`, and return its problems, estimates, reuse and fit to this machine."""
    add_jobs(context)
    stages: dict[str, Estimate] = {}
    machine = detect_machine()
    for name, job in context.jobs.items():
        stages[name] = {"published": job.stage.published} if job.stage.published else {}
        with contextlib.suppress(InputError):  # A stage that depends on a missing file has no estimate.
            stages[name] |= estimate_job(job, machine)
    requirements = {
        name: (job.resources, stages[name].get("gpu_bytes", 0), stages[name].get("host_bytes", 0))
        for name, job in context.jobs.items()
    }
    disk_usage = {name: _list_disk_usage(context, estimate) for name, estimate in stages.items()}
    has_invalid_inputs = bool(context.problems)
    context.problems += find_output_problems(context)
    plans = plan_reuse(context, has_invalid_inputs)
    return {
        "problems": list_distinct_problems(context),
        "stages": stages,
        "outputs": plans,
        "assumptions": ASSUMPTIONS,
        "hardware": check_fit(requirements, machine, disk_usage),
    }


def estimate_job(job: Job, machine: Machine) -> Estimate:
    """Estimate the size and cost of `job`. `machine` gives the default number of training ranks."""
    if isinstance(job, TrainJob):
        return _estimate_training(job, machine)
    if isinstance(job, RlJob):
        return _estimate_reinforcement_learning(job, machine)
    if isinstance(job, ExportJob):
        checkpoint_bytes = _estimate_checkpoint_bytes(job.card)
        return {"checkpoint_bytes": checkpoint_bytes, "disk_bytes": checkpoint_bytes}
    if isinstance(job, CacheJob):
        return _estimate_caching(job)
    if isinstance(job, EvalJob) and not job.stage.checkpoint:  # The cost of a `policy` is unknown.
        return {"samples": len(job.dataset.expected_size.lengths)}
    if isinstance(job, EvalJob):
        return _estimate_rollouts(job, job.dataset.expected_size)
    if isinstance(job, DaggerJob):
        return _estimate_rollouts(job, job.estimate_size())
    has_samples = job.PRODUCT in ("episodes", "trajectories", "questions")
    return {"samples": len(_require_size(job.estimate_size()).lengths)} if has_samples else {}


def _estimate_rollouts(job: Job, episodes: DatasetSize) -> Estimate:
    cost = CostModel(job.card.model, job.card.embodiment.camera)
    turn_flops = cost.vision_flops + cost.spatial_flops + cost.estimate_language_flops(cost.count_tokens(1))
    return {
        "samples": len(episodes.lengths),
        "gpu_hours": _convert_to_gpu_hours(turn_flops * sum(episodes.lengths)),
    }


def _estimate_caching(job: CacheJob) -> Estimate:
    cost = CostModel(job.model, job.embodiment.camera)
    trajectory_frame_count = _sum_dataset_sizes(job.context, job.stage.trajectories, "trajectories").frames
    question_frame_count = _sum_dataset_sizes(job.context, job.stage.questions, "questions").frames
    frame_count = trajectory_frame_count + question_frame_count
    cache_bytes = trajectory_frame_count * cost.count_latent_bytes(semantic=True)
    cache_bytes += question_frame_count * cost.count_latent_bytes(semantic=False)
    flops = frame_count * cost.spatial_flops + trajectory_frame_count * cost.vision_flops
    return {
        "samples": frame_count,
        "cache_bytes": cache_bytes,
        "disk_bytes": cache_bytes,
        "gpu_hours": _convert_to_gpu_hours(flops),
    }


def _estimate_training(job: TrainJob, machine: Machine) -> Estimate:
    stage = job.stage
    model = job.card.model
    trajectories = _sum_dataset_sizes(job.context, stage.trajectories, "trajectories")
    questions = [_sum_dataset_sizes(job.context, [name], "questions") for name in stage.questions]
    window_shapes = Counter(
        (len(window), min(model.keyframes, window.start))
        for turn_count in trajectories.lengths
        for window in model.split_windows(turn_count)
    )
    conversation_shapes = Counter((frame_count, 0) for size in questions for frame_count in size.lengths)
    question_fraction = stage.question_share if conversation_shapes else 0
    sample_flops = (1 - question_fraction) * _estimate_mean_flops(job, window_shapes)
    sample_flops += question_fraction * _estimate_mean_flops(job, conversation_shapes)
    recomputation_factor = 4 / 3 if stage.activation_checkpointing else 1
    step_count = count_steps(stage, window_shapes.total())
    sample_count = step_count * stage.windows
    memory = TrainingMemory(job.card, stage, _count_ranks(job, machine), trajectories, questions)
    is_small = memory.snapshot_bytes <= MAX_DEFAULT_OPTIMIZER_BYTES
    keeps_optimizer = is_small if stage.keep_optimizer is None else stage.keep_optimizer
    return _estimate_optimization(job, step_count, memory) | {
        "samples": sample_count,
        "optimizer_bytes": memory.snapshot_bytes if keeps_optimizer else 0,
        "gpu_hours": _convert_to_gpu_hours(sample_count * sample_flops * recomputation_factor),
    }


def _estimate_reinforcement_learning(job: RlJob, machine: Machine) -> Estimate:
    episodes = sum((_require_size(dataset.expected_size) for dataset in job.datasets), DatasetSize())
    cost = RlCost(job.card, job.stage, min(_count_ranks(job, machine), job.stage.groups), episodes, [])
    return _estimate_optimization(job, job.stage.steps, cost) | {
        "samples": cost.rollout_count,
        "gpu_hours": _convert_to_gpu_hours(cost.flops),
    }


def _estimate_optimization(job: OptimizationJob, step_count: int, memory: TrainingMemory) -> Estimate:
    stage = job.stage
    export_count = (step_count - 1) // stage.export_every if stage.export_every else 0
    checkpoint_bytes = (1 + export_count + bool(stage.validation)) * _estimate_checkpoint_bytes(job.card)
    return {
        "steps": step_count,
        "gpu_bytes": memory.gpu_bytes,
        "host_bytes": memory.host_bytes,
        "checkpoint_bytes": checkpoint_bytes,
        "disk_bytes": checkpoint_bytes + (MAX_SNAPSHOT_COUNT + 1) * memory.snapshot_bytes,
        "snapshot_bytes": memory.snapshot_bytes,
    }


def _estimate_mean_flops(job: TrainJob, shape_counts: Counter[tuple[int, int]]) -> float:
    """Return the mean training FLOPs of samples that are counted by (frame count, keyframe count)."""
    cost = CostModel(job.card.model, job.card.embodiment.camera)
    is_vision_frozen = not job.stage.vision_learning_rate
    mean_flops = 0.0
    for shape, count in shape_counts.items():
        flops = cost.estimate_training_flops(cost.count_tokens(*shape), sum(shape), is_vision_frozen)
        mean_flops += count / shape_counts.total() * flops
    return mean_flops


def _count_ranks(job: Job, machine: Machine) -> int:
    try:
        return machine.build_pool(job.resources).workers
    except InputError:  # `check_fit` reports that the workers do not fit.
        return job.resources.workers or 1


def _estimate_checkpoint_bytes(card: Card) -> int:
    cost = CostModel(card.model, card.embodiment.camera)
    return cost.element_bytes * cost.total_parameters


def _list_disk_usage(context: RunContext, estimate: Estimate) -> list[DiskUsage]:
    if "cache_bytes" in estimate:
        return [DiskUsage(context.cache, estimate["cache_bytes"])]
    if "checkpoint_bytes" not in estimate:
        return []
    checkpoint_bytes = estimate["checkpoint_bytes"]
    if get_s3_path(
        context.root
    ):  # Each snapshot is staged locally, and later stages download the checkpoint.
        return [DiskUsage(get_scratch_directory(), checkpoint_bytes, estimate.get("snapshot_bytes", 0))]
    persistent_bytes = checkpoint_bytes + estimate.get("optimizer_bytes", 0)
    return [DiskUsage(context.root, persistent_bytes, estimate["disk_bytes"] - persistent_bytes)]


def _sum_dataset_sizes(context: RunContext, names: list[str], product: Product) -> DatasetSize:
    total = DatasetSize()
    for name in names:
        producer = context.find_producer(name, product)
        if producer:
            size = producer.estimate_size()
        else:
            size = read_stored_size(context.get_output(name, product).directory, product)
        total += _require_size(size)
    return total


def read_stored_size(directory: Path, product: Product) -> DatasetSize:
    """Return the size of the dataset in `directory`.

    For questions it includes the longest conversation, whose labels can determine the peak memory.
    """
    size = DatasetSize.from_directories([directory])
    if product != "questions":
        return size
    column = FrameDataset.open([directory], ["exchanges"]).table["exchanges"]
    rows = (row for chunk in column.chunks for row in chunk.to_pylist())
    lengths = (sum(len(exchange["question"] + exchange["answer"]) for exchange in row) for row in rows)
    return replace(size, max_text_length=max(lengths, default=0))


def _require_size(size: DatasetSize) -> DatasetSize:
    if not size.lengths:
        raise InputError("Its files could not be read.")
    return size


def _convert_to_gpu_hours(flops: float) -> float:
    return flops / (TFLOPS * 1e12 * 3600)
