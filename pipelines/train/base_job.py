"""The driver's part that the stages which train have in common."""

from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from model.card import CARD_FILE
from pipelines.config.stages.train import EXPORTS_DIRECTORY, Optimization
from pipelines.core.curves import MetricHistory, read_history
from pipelines.core.job import Job
from pipelines.core.outputs import Output
from pipelines.core.progress import Progress
from pipelines.data.training_data import TrainingData
from pipelines.train.best import promote_candidate, select_best_step
from pipelines.train.spec import OptimizationSpec
from pipelines.train.validation_inputs import ValidationInputs
from prospect.errors import InputError, format_bullets


class OptimizationJob(Job):
    """A job whose workers update a model, and write it as a checkpoint with its curves."""

    PRODUCT = "checkpoint"
    stage: Optimization
    _validation: ValidationInputs | None = None

    def check_reuse(self, output: Output) -> None:
        """`export_every` is not fingerprinted, and cannot add files to `output`."""
        interval = self.stage.export_every
        stored_stage = (output.manifest.recipe or {}).get("stages", {}).get(self.name, {})
        if interval is None or interval == stored_stage.get("export_every"):
            return
        steps = range(interval, output.manifest.result["steps"], interval)
        exports = (output.directory / EXPORTS_DIRECTORY / f"step-{step}" for step in steps)
        missing_names = [export.name for export in exports if not (export / CARD_FILE).is_file()]
        if missing_names:
            raise InputError(
                f"export_every={interval} cannot take effect, because {output.directory} has finished "
                f"without these exports:{format_bullets(missing_names, 3)}\nRemove `export_every`."
            )

    def _run_training(
        self, spec: OptimizationSpec, training_data: TrainingData, pool: WorkerPoolSpec, progress: Progress
    ) -> MetricHistory:
        """Record `training_data`, train to the last step of `spec`, and return the logged metrics."""
        from pipelines.train.launch import launch_training

        training_data.write(spec.output_directory)
        with progress.show_bar(spec.steps, "steps") as update_bar:

            def report_metrics(step: int, metrics: dict[str, float]) -> None:
                update_bar(step)
                progress.log_metrics(metrics, step)

            launch_training(spec, pool, self.resources, report_metrics)
        return read_history(spec.output_directory)

    def _store_best_checkpoint(
        self, spec: OptimizationSpec, history: MetricHistory, training_data: TrainingData
    ) -> dict[str, Any]:
        """Return the result's `best` entry, or no entry if the stage has no validation."""
        if not self._validation or not spec.validation:
            return {}
        best = select_best_step(history, spec.validation.settings.selection_metric)
        assert best  # The last step is always validated.
        best_directory = promote_candidate(spec.output_directory, best.step)
        self._validation.record_selection(training_data, best_directory)
        return {"best": best._asdict()}

    @staticmethod
    def _format_best_step(result: dict[str, Any]) -> str:
        """Return the end of the summary line, which is empty without validation."""
        best = result.get("best")
        if not best:
            return ""
        value = "unknown" if best["value"] is None else f"{best['value']:.3f}"
        return f"; best validation {best['metric']} {value} at step {best['step']:,}"
