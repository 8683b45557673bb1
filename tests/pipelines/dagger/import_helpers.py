"""Runs an `import` stage in this process, without Ray."""

from pathlib import Path
from types import SimpleNamespace

from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.dagger import importing, trajectories
from pipelines.dagger.import_worker import ImportWorker
from pipelines.data.frame_datasets import FrameDataset
from tests.support import DATA

CASES = DATA / "cases"
EMBODIMENT = {"turn": 15, "camera": {"width": 64, "height": 48, "hfov": 90}}


def create_job(directory: Path, root: Path, data=None, **settings) -> importing.ImportJob:
    """Return the checked job of a stage named `mine`, or raise its first `InputError`."""
    stage = {"kind": "import", "folder": str(directory), "embodiment": EMBODIMENT} | settings
    context = RunContext(Recipe(stages={"mine": stage}, data=data or {}), root)
    job = importing.ImportJob.from_stage(context, "mine", context.recipe.stages["mine"])
    if context.problems:
        raise context.problems[0]
    return job


def run_import(directory: Path, root: Path, **settings) -> list[SimpleNamespace]:
    """Return each stored row's `episode_id`, `instruction`, `actions`, encoded `images` and `frames`."""
    job = create_job(directory, root, **settings)
    output_directory = root / "mine" / "output"
    worker = ImportWorker("mine", job.embodiment, job.context.recipe.simulator, output_directory, False)
    trajectories.finalize_trajectories(output_directory, [worker(job._items)])
    dataset = FrameDataset.open([output_directory], ["episode_id", "instruction", "expert"])
    return [
        SimpleNamespace(
            episode_id=row["episode_id"],
            instruction=row["instruction"],
            actions=[action for chunk in row["expert"] for action in chunk],
            images=list(map(bytes, dataset.read_images(row["frames"]))),
            frames=dataset.read_frames(row["frames"]),
        )
        for row in dataset.table.to_pylist()
    ]
