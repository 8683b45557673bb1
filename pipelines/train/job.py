"""The `train` stage. Its output is a checkpoint."""

import math
from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from model.card import Card
from model.loss_config import get_loss_fingerprint_fields, list_loss_modules, merge_loss_configs
from pipelines.config.stages.train import MAX_DEFAULT_OPTIMIZER_BYTES, Train
from pipelines.core.lineage import LineageResolver
from pipelines.core.model_overrides import apply_loss_overrides
from pipelines.core.outputs import Output, Product
from pipelines.core.progress import Progress
from pipelines.data.frame_datasets import FrameDataset
from pipelines.teacher_cache.directories import resolve_cache_directories, save_markers
from pipelines.teacher_cache.job import CacheJob, find_missing_latents, list_sources
from pipelines.train.base_job import OptimizationJob
from pipelines.train.loss_checks import check_labels, check_losses
from pipelines.train.optimizer_state import (
    OPTIMIZER_DIRECTORY,
    DataPosition,
    OptimizerRecord,
    describe_trainable,
    locate_optimizer_state,
    require_same_trainable,
)
from pipelines.train.snapshots import list_complete_snapshots
from pipelines.train.spec import TrainingSpec, count_steps
from pipelines.train.validation_inputs import ValidationInputs
from prospect.errors import InputError
from prospect.settings import derive_seed, hash_json


class TrainJob(OptimizationJob):
    """Trains a model on trajectories and VQA conversations whose teacher latents are cached."""

    SOURCES = ("model/**/*.py", "pipelines/train/*.py")
    stage: Train
    _sources: dict[str, Product]
    """The kind of each input dataset, by stage name or path."""
    _seed: int

    def resolve_inputs(self) -> None:
        context = self.context
        stage = self.stage
        if not stage.questions and stage.question_share != Train.model_fields["question_share"].default:
            raise InputError("`question_share` has no effect without `questions`. Remove it.")
        config = apply_loss_overrides(context.recipe, context.get_model_config(stage.checkpoint))
        check_losses(config, stage.losses)
        self._sources = list_sources(stage)
        for name in stage.validation.trajectories if stage.validation else []:
            self._sources[name] = "trajectories"
        embodiment = context.resolve_embodiment(self._sources, stage.checkpoint)
        self.card = Card.from_model(config, embodiment)
        context.get_cache_directories(self.card.teachers)  # Checks that the shared caches exist.
        self._seed = derive_seed(context.recipe.seed, self.name)
        cache_jobs = [job for job in context.jobs.values() if isinstance(job, CacheJob)]
        cached_sources = {source for job in cache_jobs for source in job.sources}
        for source in self._sources.keys() - cached_sources:
            if source in context.recipe.stages:
                raise InputError(f"No stage before it caches the latents of {source!r}. Add a `cache` stage.")
            self._resolve_latents([source])
        if stage.validation:
            loss_terms = merge_loss_configs(config, stage.losses)
            self._validation = ValidationInputs.from_settings(
                context, stage.validation, self.card, loss_terms
            )
        if stage.resume and stage.checkpoint:
            self._check_resume(stage.checkpoint)

    def list_plugin_modules(self) -> list[str]:
        config = self.card.model
        return [*config.list_plugin_modules(), *list_loss_modules(config, self.stage.losses)]

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        inputs = {
            "recordings": self._list_source_checksums(),
            "checkpoint": self.stage.checkpoint and self.context.hash_checkpoint(self.stage.checkpoint),
            "seed": self._seed,
            **self.card.get_fingerprint_fields(),
        }
        if self.stage.losses:
            inputs["losses"] = get_loss_fingerprint_fields(self.stage.losses)
        if self._validation:
            inputs |= self._validation.get_fingerprint_inputs()
        resumed_record = self._read_resumed_record()
        if resumed_record:
            inputs["optimizer"] = resumed_record.model_dump()
        return inputs

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        trajectory_directories = self._get_source_directories(self.stage.trajectories)
        turn_counts = FrameDataset.open(trajectory_directories, ["turns"]).table["turns"].to_numpy()
        window_count = int(self.card.model.count_windows(turn_counts).sum())
        position = self._get_first_position()
        spec = self._build_spec(output_directory, count_steps(self.stage, window_count), position)
        check_labels(spec)
        training_data = LineageResolver(self.context).collect_training_data(
            self.card, spec.trajectories, spec.start
        )
        history = self._run_training(spec, training_data, pool, progress)
        self._record_optimizer_state(spec, position)
        result = {"steps": spec.steps, "windows": window_count, "final_loss": history[spec.steps]["loss"]}
        if spec.start_state:
            result["previous_steps"] = spec.previous_steps
        return result | self._store_best_checkpoint(spec, history, training_data)

    def check_reuse(self, output: Output) -> None:
        """`keep_optimizer` is not fingerprinted, and cannot add files to `output`."""
        if self.stage.keep_optimizer and not list_complete_snapshots(output.directory / OPTIMIZER_DIRECTORY):
            raise InputError(
                f"keep_optimizer=true cannot take effect, because {output.directory} has no optimizer state. "
                "Remove `keep_optimizer`."
            )
        super().check_reuse(output)

    def format_summary(self, result: dict[str, Any]) -> str:
        summary = "{steps:,} steps over {windows:,} windows, final loss {final_loss:.3f}".format(**result)
        if "previous_steps" in result:
            summary += f", resumed after {result['previous_steps']:,} steps"
        return summary + self._format_best_step(result)

    def _build_spec(self, output_directory: Path, step_count: int, position: DataPosition) -> TrainingSpec:
        stage = self.stage
        cache_directory, *shared_cache_directories = self._resolve_latents(list(self._sources))
        save_markers(self.context.cache)
        start = self.context.get_checkpoint_directory(stage.checkpoint) if stage.checkpoint else None
        return TrainingSpec(
            stage=stage,
            card=self.card,
            seed=position.seed,
            steps=step_count,
            trajectories=self._get_source_directories(stage.trajectories),
            questions=self._get_source_directories(stage.questions),
            latents=cache_directory,
            start=start,
            output_directory=output_directory,
            shared_latents=shared_cache_directories,
            first_sample=position.sample_count,
            start_state=locate_optimizer_state(start) if start and stage.resume else None,
            validation=self._validation.build_spec() if self._validation else None,
            max_optimizer_bytes=self._get_max_optimizer_bytes(),
        )

    def _check_resume(self, checkpoint: str) -> None:
        """Raise `InputError` unless `checkpoint` has, or will have, a state that fits this stage's model."""
        producer = self.context.find_producer(checkpoint, "checkpoint")
        if producer is None:
            stored = OptimizerRecord.read(self.context.get_checkpoint_directory(checkpoint)).trainable
        elif not isinstance(producer, TrainJob) or checkpoint != producer.name:
            raise InputError(
                f"`resume` needs optimizer state, and {checkpoint} has none. Only the last step of a `train` "
                "stage has it. Remove `resume` to start a new optimizer from these weights."
            )
        elif producer.stage.keep_optimizer is False:
            raise InputError(f"`resume` needs optimizer state, but {checkpoint!r} sets keep_optimizer=false.")
        else:
            stored = describe_trainable(producer.stage, producer.card.model)
        require_same_trainable(describe_trainable(self.stage, self.card.model), stored, checkpoint)

    def _read_resumed_record(self) -> OptimizerRecord | None:
        if not self.stage.resume or not self.stage.checkpoint:
            return None
        return OptimizerRecord.read(self.context.get_checkpoint_directory(self.stage.checkpoint))

    def _get_first_position(self) -> DataPosition:
        """Continue a resumed training's order if the data is the same. Otherwise start a new one."""
        order = hash_json(self._list_source_checksums(), self.stage.question_share, self.context.recipe.seed)
        resumed_record = self._read_resumed_record()
        if resumed_record and resumed_record.position.order == order:
            return resumed_record.position
        return DataPosition(order=order, seed=self._seed, sample_count=0)

    def _get_max_optimizer_bytes(self) -> float:
        if self.stage.keep_optimizer is not None:
            return math.inf if self.stage.keep_optimizer else 0
        stages = self.context.recipe.stages.values()
        is_resumed = any(
            isinstance(stage, Train) and stage.resume and stage.checkpoint == self.name for stage in stages
        )
        return math.inf if is_resumed else MAX_DEFAULT_OPTIMIZER_BYTES

    def _record_optimizer_state(self, spec: TrainingSpec, first_position: DataPosition) -> None:
        sample_count = first_position.sample_count + spec.steps * self.stage.windows
        record = OptimizerRecord(
            steps=spec.previous_steps + spec.steps,
            position=first_position.model_copy(update={"sample_count": sample_count}),
            trainable=describe_trainable(self.stage, self.card.model),
        )
        record.write_if_kept(spec.output_directory)

    def _list_source_checksums(self) -> list[str]:
        names = [*self.stage.trajectories, *self.stage.questions]
        return [self.context.get_output(name, self._sources[name]).checksum for name in names]

    def _get_source_directories(self, names: list[str]) -> list[Path]:
        return [self.context.get_output(name, self._sources[name]).directory for name in names]

    def _resolve_latents(self, names: list[str]) -> list[Path]:
        """Return the cache directories, and check that they hold the latents of all datasets in `names`."""
        outputs = [self.context.get_output(name, self._sources[name]) for name in names]
        directories = resolve_cache_directories(self.context, self.card.model, outputs)
        missing_keys = find_missing_latents([output.directory for output in outputs], *directories)
        if missing_keys:
            raise InputError(
                f"{self.context.cache} lacks these teachers' latents for {len(missing_keys):,} recordings. "
                "Run `prospect cache` on them, or add the directory that has them to `shared_caches`."
            )
        return directories
