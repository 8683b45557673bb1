"""Creates the jobs of a recipe's stages, which validates every input before a worker starts."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from infra.storage.paths import resolve_path
from pipelines.core.context import RunContext
from pipelines.core.job import Job
from pipelines.dagger.importing import ImportJob
from pipelines.dagger.job import DaggerJob, DemonstrationsJob
from pipelines.eval.job import EvalJob
from pipelines.eval.multi_job import MultiEvalJob
from pipelines.eval.report.job import ReportJob
from pipelines.generate import GenerateJob
from pipelines.orchestration.preflight import StageRequirements, find_worker_problems
from pipelines.rl.job import RlJob
from pipelines.teacher_cache.job import CacheJob
from pipelines.train.export import ExportJob
from pipelines.train.job import TrainJob
from pipelines.vqa.job import QuestionsJob
from prospect.errors import InputError, ProspectError, suggest_name

JOBS: dict[str, type[Job]] = {
    "generate": GenerateJob,
    "import": ImportJob,
    "questions": QuestionsJob,
    "demonstrations": DemonstrationsJob,
    "dagger": DaggerJob,
    "cache": CacheJob,
    "train": TrainJob,
    "rl": RlJob,
    "export": ExportJob,
    "eval": EvalJob,
    "evals": MultiEvalJob,
    "report": ReportJob,
}
MODEL_KINDS = {"dagger", "cache", "train", "rl", "eval", "evals"}
"""Stage kinds whose workers run torch on their GPU."""
CACHE_KINDS = {"cache", "train"}
"""Stage kinds whose workers use the teacher cache."""
RENDERING_KINDS = {"generate", "demonstrations", "dagger", "rl", "eval", "evals"}
"""Stage kinds whose workers always need to render. A report omits the pictures that it cannot render."""


def add_jobs(context: RunContext) -> None:
    """Fill in `context.jobs` and `context.problems`.

    An invalid recipe ends the checks, whereas an invalid file does not. With `context.only`, a later stage
    that has a problem is omitted instead of reported.
    """
    if context.only and context.only not in context.recipe.stages:
        raise InputError(
            f"The recipe has no stage {context.only!r}. {suggest_name(context.only, context.recipe.stages)}"
        )
    for name, stage in context.recipe.stages.items():
        earlier_problem_count = len(context.problems)
        is_optional = context.only in context.jobs
        with context.collect_problems():
            context.jobs[name] = JOBS[stage.kind].from_stage(context, name, stage)
        for problem in context.problems[earlier_problem_count:]:
            problem.stage = name
        if is_optional and len(context.problems) > earlier_problem_count:
            del context.problems[earlier_problem_count:]
            context.jobs.pop(name, None)
        if name not in context.jobs:
            break
    jobs = [job for name, job in context.jobs.items() if context.only in (None, name)]
    if jobs:
        with context.collect_problems():
            context.problems += find_worker_problems([_get_requirements(job) for job in jobs])


def _get_requirements(job: Job) -> StageRequirements:
    kind = job.context.recipe.stages[job.name].kind
    renders = kind in RENDERING_KINDS or (isinstance(job, ImportJob) and job.needs_rendering)
    simulator = job.context.recipe.simulator if renders else None
    caches: tuple[Path, ...] = ()
    if kind in CACHE_KINDS:
        caches = (job.context.cache, *map(resolve_path, job.context.recipe.shared_caches))
    return StageRequirements(job.name, job.resources, kind in MODEL_KINDS, simulator, caches)


def list_distinct_problems(context: RunContext) -> list[str]:
    """Return each distinct message in `context.problems`, prefixed with the first stage that it affects."""
    messages: dict[str, str] = {}
    for problem in context.problems:
        location = f"in stage {problem.stage}: " if problem.stage else ""
        messages.setdefault(str(problem), f"{location}{problem}")
    return list(messages.values())


def format_problems(context: RunContext) -> str:
    """Return one error message that lists all of `context.problems`."""
    problems = list_distinct_problems(context)
    if len(problems) > 1:
        problems.insert(0, f"{len(problems)} things need fixing.")
    return "\n\n".join(problems)


@contextmanager
def tag_errors_with_stage(stage: str) -> Iterator[None]:
    """Set the `stage` attribute of a `ProspectError` from the block, unless it is already set."""
    try:
        yield
    except ProspectError as error:
        error.stage = error.stage or stage
        raise
