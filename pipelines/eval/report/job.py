"""The `report` stage, which writes a run's results as one HTML page and as Markdown, LaTeX and CSV tables."""

import functools
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.files import write_bytes
from infra.storage.paths import resolve_path
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.evaluation import Report
from pipelines.config.stages.train import strip_best_suffix
from pipelines.core.context import RunContext
from pipelines.core.job import Job
from pipelines.core.outputs import MANIFEST_FILE, Output
from pipelines.core.progress import Progress
from pipelines.core.source import hash_source
from pipelines.eval.names import shorten_paths
from pipelines.eval.report.formats import FORMATS
from pipelines.eval.report.rescoring import rescore_result
from pipelines.eval.report.sources import read_named_results
from pipelines.eval.report.summary import summarise_results
from pipelines.eval.report.tables import build_tables
from pipelines.eval.report.training import find_training_stages
from pipelines.eval.results import EvalResult
from prospect.errors import InputError
from prospect.settings import hash_json

PAGE_FILE = "report.html"
REPORT_SOURCES = "pipelines/eval/**/*.py", "pipelines/eval/report/page/*"


class ReportJob(Job):
    """Summarises evaluations, and renders maps and videos of their episodes."""

    PRODUCT = "report"
    stage: Report
    _result_names: Sequence[str]

    def resolve_inputs(self) -> None:
        self._result_names = self.stage.results or _list_evaluation_stages(self.context)
        if not self._result_names:
            raise InputError("No evaluation comes before it. Reorder the stages, or name `results`.")
        for name in self._result_names:
            if not self.context.find_producer(name, "results"):
                with self.context.collect_problems():
                    self._read_results({name: resolve_path(name)})

    def get_fingerprint_inputs(self) -> dict[str, Any]:
        """Return digests of the results and of the report's source code.

        A report is cheap, so a source change makes a new one without requiring `--stale`. With
        `--stale keep`, the source digest is that of an existing report of the same results, which is reused.
        """
        inputs = {"results": _hash_results(self._results), "code": hash_source(REPORT_SOURCES)}
        if self.context.reuse_policy.stale == "keep":
            stored_digests = self._list_stored_source_digests(inputs)
            if stored_digests and inputs["code"] not in stored_digests:
                inputs["code"] = stored_digests[-1]
        return inputs

    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        from infra.cluster.parallel_map import map_tasks
        from pipelines.eval.report import rendering
        from pipelines.eval.report.webpage import render_webpage

        results = self._results
        stages = find_training_stages(results)
        tables = build_tables(summarise_results(results, stages))
        episode_ids = list(map(str, self.stage.video_episodes))
        video_keys = rendering.select_video_episodes(results, self.stage.videos, episode_ids)
        requests = rendering.plan_render_requests(results, video_keys)
        shards = [requests[index :: pool.workers] for index in range(min(pool.workers, len(requests)))]
        build_worker = functools.partial(_build_render_worker, self.context.recipe.simulator, bool(pool.gpus))
        media = sum(map_tasks(build_worker, shards, pool), rendering.RenderedMedia())
        page = render_webpage(self.context.root.name, tables, results, media, stages)
        write_bytes(output_directory / PAGE_FILE, page.encode())
        for suffix, format_tables in FORMATS.items():
            write_bytes(output_directory / f"tables{suffix}", format_tables(tables).encode())
        progress.log_artifact(output_directory / PAGE_FILE)
        return {"results": len(results), "videos": len(media.videos), "undrawn": sorted(media.problems)}

    def is_output_complete(self, output: Output) -> bool:
        return not output.manifest.result["undrawn"]

    def format_summary(self, result: dict[str, Any]) -> str:
        summary = "{results} results, {videos} videos".format(**result)
        if result["undrawn"]:
            summary += f"; some maps or videos are missing: {result['undrawn'][0]}"
        return summary

    def list_announcements(self, output: Output) -> list[str]:
        return [f"Report: {output.directory / PAGE_FILE}"]

    @functools.cached_property
    def _results(self) -> list[EvalResult]:
        paths = map(self._resolve_result_path, self._result_names)
        return self._read_results(dict(zip(shorten_paths(self._result_names), paths, strict=True)))

    def _read_results(self, paths: dict[str, Path]) -> list[EvalResult]:
        results = read_named_results(paths)
        if self.stage.success_distance is None:
            return results
        return [rescore_result(result, self.stage.success_distance) for result in results]

    def _resolve_result_path(self, name: str) -> Path:
        if name in self.context.recipe.stages:
            return self.context.get_output(name, "results").directory
        return resolve_path(name)

    def _list_stored_source_digests(self, inputs: dict[str, str]) -> list[str]:
        """Return the `code` of each complete report whose other inputs equal `inputs`, oldest first."""
        expected_inputs = self.stage.get_fingerprint_fields() | inputs
        manifest_paths = (self.context.root / self.name).glob(f"*/{MANIFEST_FILE}")
        digests = []
        for path in sorted(manifest_paths, key=lambda path: path.stat().st_mtime):
            with suppress(InputError):  # A report with an unreadable manifest cannot be reused.
                output = Output.find_finished(path.parent)
                if output is None or "code" not in output.manifest.made_from:
                    continue
                stored_inputs = output.manifest.made_from
                is_match = hash_json(stored_inputs | {"code": inputs["code"]}) == hash_json(expected_inputs)
                if is_match and self.is_output_complete(output):
                    digests.append(stored_inputs["code"])
        return digests


def _hash_results(results: Sequence[EvalResult]) -> str:
    entries = []
    for result in results:
        episodes = [(episode.id, episode.metrics, episode.steps) for episode in result.episodes]
        entries.append([result.label, result.conditions, result.count_overlap(), hash_json(episodes)])
    return hash_json(entries)


def _list_evaluation_stages(context: RunContext) -> list[str]:
    """Return the evaluation stages. Those of the last checkpoint come first, to serve as the baseline."""
    checkpoint_names = [name for name, job in context.jobs.items() if job.PRODUCT == "checkpoint"]
    checkpoints = {
        name: strip_best_suffix(getattr(job.stage, "checkpoint", None) or "")
        for name, job in context.jobs.items()
        if job.PRODUCT == "results"
    }
    return sorted(checkpoints, key=lambda name: checkpoints[name] not in checkpoint_names[-1:])


def _build_render_worker(settings: SimulatorSettings, use_gpu: bool) -> Callable[[Sequence[Any]], Any]:
    from pipelines.eval.report.rendering import render_media

    return functools.partial(render_media, settings, use_gpu)
