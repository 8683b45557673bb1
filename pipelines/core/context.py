"""The state of one run. It resolves the names by which a recipe's stages refer to their inputs."""

import functools
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, Protocol, TypeVar

from infra.storage.paths import resolve_path
from model.card import Card
from model.config import ModelConfig
from model.loading.integrity import verify_checkpoint
from navigation.simulators import Simulator
from pipelines.config.recipe import Recipe
from pipelines.config.rounds import expand_rounds
from pipelines.config.spatial_settings import reject_ignored_settings
from pipelines.config.stages.train import BEST_DIRECTORY, Optimization, strip_best_suffix
from pipelines.core.checkpoints import format_hub_advice, is_remote_checkpoint
from pipelines.core.model_overrides import check_model_overrides
from pipelines.core.outputs import Output, Product, hash_files, locate_output
from pipelines.core.weights import PARTS, HubRevisions, validate_weights
from pipelines.data.frame_datasets import DatasetSize
from prospect.embodiment import Embodiment
from prospect.errors import CorruptFileError, InputError, format_bullets, suggest_name
from prospect.settings import Settings, hash_json

S = TypeVar("S", bound=Settings)


class Producer(Protocol):
    """The part of `Job` that later stages use before its output exists."""

    PRODUCT: ClassVar[Product]
    embodiment: Embodiment
    card: Card

    def estimate_size(self) -> DatasetSize:
        """Return the expected size of the output."""


class MissingStageOutputError(InputError):
    """A stage's input is another stage that has no output yet."""


@dataclass(frozen=True)
class ReusePolicy:
    """What to do with existing outputs that cannot be reused as they are."""

    stale: Literal["keep", "redo"] | None = None
    """What to do with an output written by different source code. With None, such an output is an error."""
    remake: frozenset[str] = frozenset()
    """The stages to run again in a new directory if their finished output is unusable."""

    def check_stage_names(self, stage_names: Collection[str]) -> None:
        """Raises `InputError` if `remake` has a stage that is not in `stage_names`."""
        for name in sorted(self.remake.difference(stage_names)):
            raise InputError(
                f"--remake: this command runs no stage {name!r}. {suggest_name(name, stage_names)}"
            )


@dataclass
class RunContext:
    """The recipe, root directory, jobs and outputs of one run."""

    recipe: Recipe
    """The recipe, with each DAgger round as stages of its own."""
    root: Path
    only: str | None = None
    """The name of the only stage to run. None runs all stages."""
    reuse_policy: ReusePolicy = field(default_factory=ReusePolicy)
    simulators: dict[str, str] = field(default_factory=dict)
    """The names of the simulators started so far, by their settings as JSON. A sweep's runs share it."""
    jobs: dict[str, Any] = field(default_factory=dict)
    """The `Job` of each stage created so far. `Job` depends on this class, so its type is not named here."""
    outputs: dict[str, Output] = field(default_factory=dict)
    problems: list[InputError] = field(default_factory=list)
    """The input errors collected so far, which are reported together."""
    corrupt_outputs: dict[str, CorruptFileError] = field(default_factory=dict)
    """The errors of corrupt outputs of stages that `only` excludes.

    Each is raised if its output is needed.
    """
    hashes_extra_files: bool = False
    """Whether a checkpoint's checksum covers every file in its directory, as it did up to 0.4.0."""

    def __post_init__(self) -> None:
        self.recipe = expand_rounds(self.recipe)

    @contextmanager
    def collect_problems(self) -> Iterator[None]:
        """Append an `InputError` raised in the block to `problems`, instead of propagating it."""
        try:
            yield
        except InputError as problem:
            self.problems.append(problem)

    def get_selected_stages(self) -> list[str]:
        """Return the names of the stages to run."""
        return [self.only] if self.only else list(self.recipe.stages)

    def resolve_data_path(self, text: str) -> Path:
        """Return the path `text`, resolved against the recipe's `data_root`."""
        return resolve_path(text, resolve_path(self.recipe.data_root))

    def find_producer(self, name: str, product: Product) -> Producer | None:
        """Return the job of the stage `name`, or None if the recipe has no such stage.

        Raises `InputError` if that stage comes later or does not write `product`.
        """
        if product == "checkpoint":
            name = self._get_checkpoint_stage(name) or name
        if name not in self.recipe.stages:
            return None
        if name not in self.jobs:
            raise InputError(f"Its input {name!r} does not come before it. Reorder the stages.")
        if product != self.jobs[name].PRODUCT:
            raise InputError(f"It needs {product}, but the stage {name!r} makes {self.jobs[name].PRODUCT}.")
        return self.jobs[name]

    def get_output(self, name: str, product: Product) -> Output:
        """Return the finished output of the stage or path `name`, which must contain `product`."""
        if self.find_producer(name, product):
            if name in self.corrupt_outputs:
                raise self.corrupt_outputs[name]
            if name not in self.outputs:
                raise MissingStageOutputError(
                    f"It needs the stage {name!r}, which has not run with these settings."
                )
            return self.outputs[name]
        output = Output.find_finished(self._locate_existing_output(name))
        if output is None or output.manifest.product != product:
            raise InputError(f"{name} is not a finished output that holds {product}.")
        if product != "episodes":  # Users may edit episode files, which are hashed when they are used.
            output.verify_checksums()
        return output

    def get_checkpoint_directory(self, name: str) -> Path:
        """Return the directory of the checkpoint `name`: a stage, `STAGE/best`, a path or a remote reference.

        Unlike other outputs, a checkpoint needs no manifest, so that it can be shared.
        """
        stage_name = self._get_checkpoint_stage(name)
        if stage_name is None:
            return self._locate_checkpoint(name)
        directory = self.get_output(stage_name, "checkpoint").directory
        return directory if stage_name == name else directory / BEST_DIRECTORY

    def hash_checkpoint(self, name: str) -> str:
        """Verify the checkpoint `name`, and return a digest of its files."""
        directory = self.get_checkpoint_directory(name)
        verify_checkpoint(directory)
        return hash_json(hash_files(directory, None if self.hashes_extra_files else "checkpoint"))

    def get_card(self, name: str) -> Card:
        """Return the card of the checkpoint `name`. Raises `InputError` if the recipe contradicts it."""
        producer = self.find_producer(name, "checkpoint")
        card = producer.card if producer else Card.read(self._locate_checkpoint(name))
        check_model_overrides(
            self.recipe, card.model, self._get_checkpoint_stage(name) or name, self.revisions
        )
        _require_no_conflicts("embodiment", self.recipe.embodiment, card.embodiment, name)
        return card

    def get_model_config(self, checkpoint: str | None) -> ModelConfig:
        """Return the model configuration of `checkpoint` or, if that is None, of the recipe."""
        if checkpoint:
            return self.get_card(checkpoint).model
        if self.recipe.model is None:
            raise InputError("It needs a model. Give it a `checkpoint`, or a recipe that has a `model`.")
        return self._untrained_model_config

    def resolve_weights(self, model: ModelConfig) -> ModelConfig:
        """Return `model` with its pretrained weights validated. The recipe may give them a new location."""
        recipe_model = self.recipe.model or model
        for part in PARTS:
            if not getattr(model, part).is_random:
                with self.collect_problems():
                    model = validate_weights(model, part, getattr(recipe_model, part).weights, self.revisions)
        return model

    @functools.cached_property
    def revisions(self) -> HubRevisions:
        """The pinned Hugging Face Hub revisions of this root."""
        return HubRevisions(self.root)

    @functools.cached_property
    def _untrained_model_config(self) -> ModelConfig:
        assert self.recipe.model
        reject_ignored_settings(self.recipe.model.spatial)
        return self.resolve_weights(self.recipe.model)

    def resolve_embodiment(self, sources: Mapping[str, Product], checkpoint: str | None) -> Embodiment:
        """Return the embodiment of `sources` and `checkpoint`.

        Raises `InputError` if they differ from each other or from the recipe's.
        """
        embodiments = {name: self._get_source_embodiment(name, product) for name, product in sources.items()}
        if checkpoint:
            embodiments[checkpoint] = self.get_card(checkpoint).embodiment
        (first_name, embodiment), *others = embodiments.items()
        for name, other in others:
            differences = Embodiment(**other.get_fingerprint_fields()).find_conflicts(embodiment)
            if differences:
                raise InputError(
                    f"{name} is of another robot than {first_name}:{format_bullets(differences)}"
                )
        return _require_no_conflicts("embodiment", self.recipe.embodiment, embodiment, first_name)

    @property
    def simulator(self) -> str:
        """The simulator's name and version. The first access starts it, without a renderer."""
        settings = self.recipe.simulator
        key = settings.model_dump_json()
        if key not in self.simulators:
            self.simulators[key] = "none"
            with self.collect_problems(), Simulator.start(settings, Embodiment(), render=False) as simulator:
                self.simulators[key] = simulator.name
        return self.simulators[key]

    @property
    def cache(self) -> Path:
        """The directory of the writable teacher cache."""
        return resolve_path(self.recipe.cache) if self.recipe.cache else self.root / "latents"

    def get_cache_directories(self, teacher_identity: str) -> list[Path]:
        """Return the latent directories of `teacher_identity`: the writable one, then the shared ones."""
        shared_directories = list(map(resolve_path, self.recipe.shared_caches))
        missing_directories = [directory for directory in shared_directories if not directory.exists()]
        if missing_directories:
            raise InputError(f"These `shared_caches` do not exist:{format_bullets(missing_directories)}")
        return [directory / teacher_identity for directory in (self.cache, *shared_directories)]

    def _get_source_embodiment(self, name: str, product: Product) -> Embodiment:
        producer = self.find_producer(name, product)
        if producer:
            return producer.embodiment
        return Embodiment(**self.get_output(name, product).manifest.made_from["embodiment"])

    def _get_checkpoint_stage(self, name: str) -> str | None:
        """Return the stage that writes the checkpoint `name`, or None if `name` is a path."""
        stage_name = strip_best_suffix(name)
        stage = self.recipe.stages.get(stage_name)
        if stage is None:
            return None
        if stage_name != name and not (isinstance(stage, Optimization) and stage.validation):
            raise InputError(
                f"{name} does not exist, because {stage_name!r} is not a `train` stage with `validation`, "
                "nor an `rl` stage with it."
            )
        return stage_name

    def _locate_checkpoint(self, name: str) -> Path:
        if is_remote_checkpoint(name):
            return self.revisions.locate_checkpoint(name)
        return self._locate_existing_output(name, format_hub_advice(name))

    def _locate_existing_output(self, name: str, extra_advice: str = "") -> Path:
        base_name = strip_best_suffix(name)
        if not resolve_path(base_name).exists():
            known_names = [*self.recipe.data, *self.jobs]
            is_path = "/" in base_name or not known_names
            advice = "Check the path." if is_path else suggest_name(base_name, known_names)
            raise InputError(f"{name} is not a stage, and no such path exists. {advice}{extra_advice}")
        return locate_output(name)


def _require_no_conflicts(section: str, requested: S | None, stored: S, origin: str) -> S:
    conflicts = requested.find_conflicts(stored) if requested else []
    if conflicts:
        raise InputError(
            f"The recipe's {section} contradicts {origin}. Remove these overrides:"
            + format_bullets(f"{section}.{conflict}" for conflict in conflicts)
        )
    return stored
