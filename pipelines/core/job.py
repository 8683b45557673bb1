"""The base class of jobs. A job executes one stage of a particular run."""

import itertools
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, Self

from infra.cluster.resources import WorkerPoolSpec
from infra.storage.paths import resolve_path
from model.card import Card
from pipelines.config.stages.base import Stage
from pipelines.core.context import RunContext
from pipelines.core.dependencies import find_outputs_at, iterate_strings, list_possible_inputs
from pipelines.core.outputs import Output, Product
from pipelines.core.progress import Progress
from pipelines.core.source import SOURCE_ROOT, hash_source
from pipelines.data.frame_datasets import DatasetSize
from prospect.embodiment import Embodiment
from prospect.errors import InputError, StorageError
from prospect.files import hash_file
from prospect.plugin_sources import hash_plugin_sources


class Job(ABC):
    """One stage of a run. Use `from_stage` to build it, since the constructor does no I/O or validation."""

    PRODUCT: ClassVar[Product]
    """The kind of output that the job writes."""
    SOURCES: ClassVar[tuple[str, ...]] = ()
    """Glob patterns of the source files whose edits make an output stale.

    A job without any has an algorithm version among its fingerprint inputs.
    """

    embodiment: Embodiment
    card: Card
    """The card of the checkpoint that the job writes or runs. Set only by jobs that have one."""

    def __init__(self, context: RunContext, name: str, stage: Stage) -> None:
        self.context = context
        self.name = name
        self.stage = stage
        self.resources = context.recipe.resources.copy_with_overrides(
            stage.resources.model_dump(exclude_unset=True)
        )

    @classmethod
    def from_stage(cls, context: RunContext, name: str, stage: Stage) -> Self:
        """Return the prepared job of `stage`, which is named `name` in the recipe of `context`."""
        job = cls(context, name, stage)
        job.resolve_inputs()
        return job

    def resolve_inputs(self) -> None:
        """Load and validate everything that is known before the run starts.

        Raises `InputError` for invalid settings. Problems with files go to `context.collect_problems()`
        instead, so that they are reported together.
        """
        return

    @abstractmethod
    def get_fingerprint_inputs(self) -> dict[str, Any]:
        """Return what the output depends on besides the stage's settings. Earlier stages have already run."""

    @abstractmethod
    def write_output(
        self, output_directory: Path, pool: WorkerPoolSpec, progress: Progress
    ) -> dict[str, Any]:
        """Write the output on the workers of `pool`, resuming any interrupted attempt in the directory.

        Returns the JSON summary that is stored as the manifest's `result`.
        """

    @abstractmethod
    def format_summary(self, result: dict[str, Any]) -> str:
        """Return `result`, the summary from `write_output`, as one line for the terminal."""

    def get_parent_checkpoint(self) -> str | None:
        """Return the directory of the checkpoint that the job starts from or runs, or None."""
        name = getattr(self.stage, "checkpoint", None)
        return str(self.context.get_checkpoint_directory(name)) if isinstance(name, str) else None

    def list_input_names(self) -> list[str]:
        """Return strings that include every stage, `data` entry and path that the job reads."""
        stages = {name: stage.model_dump(mode="json") for name, stage in self.context.recipe.stages.items()}
        return list_possible_inputs(self.stage.model_dump(mode="json"), stages)

    def list_input_stages(self) -> list[str]:
        """Return the earlier stages whose outputs the job reads."""
        names = {name.partition("/")[0] for name in self.list_input_names()}
        earlier_stages = itertools.takewhile(lambda name: name != self.name, self.context.recipe.stages)
        return [name for name in earlier_stages if name in names]

    def list_input_directories(self) -> list[Path]:
        """Return the directories of the outputs that the job reads, in any root. Its inputs have run."""
        context = self.context
        recipe = context.recipe
        directories = [
            context.outputs[name].directory for name in self.list_input_stages() if name in context.outputs
        ]
        texts = [name for name in self.list_input_names() if name not in recipe.stages]
        texts += iterate_strings([recipe.data[name].model_dump() for name in texts if name in recipe.data])
        if recipe.model:
            texts += recipe.model.backbone.weights, recipe.model.spatial.weights
        paths = set()
        for text in texts:
            with suppress(InputError, RuntimeError):  # Most of the strings are not paths.
                paths |= {resolve_path(text), context.resolve_data_path(text)}
        for path in paths:
            with suppress(StorageError, OSError, ValueError):
                directories += find_outputs_at(path)
        return directories

    def list_plugin_modules(self) -> list[str]:
        """Return the modules of the job's plugins. Editing their packages makes an output stale."""
        return self.card.model.list_plugin_modules() if hasattr(self, "card") else []

    def hash_source(self) -> str | None:
        """Return the digest of `SOURCES` and the job's plugins, or None if it has no `SOURCES`."""
        return hash_source(self.SOURCES, self.list_plugin_modules()) if self.SOURCES else None

    def hash_source_files(self) -> dict[str, str]:
        """Return a short digest of each file of `SOURCES` and the job's plugins, by name."""
        paths = (path for pattern in self.SOURCES for path in SOURCE_ROOT.glob(pattern))
        checksums = {str(path.relative_to(SOURCE_ROOT)): hash_file(path) for path in paths}
        checksums |= hash_plugin_sources(self.list_plugin_modules())
        return {name: checksum[:8] for name, checksum in checksums.items()}

    def list_announcements(self, output: Output) -> list[str]:
        """Return the lines about `output` that the command prints when it finishes."""
        return []

    def estimate_size(self) -> DatasetSize:
        """Return the expected size of the output. Only jobs that other stages read data from implement it."""
        raise NotImplementedError

    def check_reuse(self, output: Output) -> None:
        """Raise `InputError` if a setting outside the fingerprint cannot take effect on `output`."""
        return

    def is_output_complete(self, output: Output) -> bool:
        """Return whether `output` is complete. If it is not, `write_output` resumes in its directory."""
        return True
