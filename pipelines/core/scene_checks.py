"""Rejects the scenes that a stage's simulator cannot simulate, before any work starts."""

import functools
import hashlib
import pickle
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import navigation
from infra.storage.files import get_scratch_directory
from navigation.episodes import Episode
from navigation.simulators import gltf, is_builtin
from pipelines.core.context import RunContext
from pipelines.data.frames import hash_file_metadata
from pipelines.data.scenes import download_scene, list_scene_files, require_scenes
from prospect.embodiment import Embodiment
from prospect.errors import InputError, format_bullets
from prospect.files import hash_file
from prospect.settings import hash_json

MAX_REPORTED_SCENES = 5
"""The check stops after this many failures, because each scene may take seconds to load."""
CACHE_DIRECTORY = "scene-checks"
"""A subdirectory of the scratch directory, with an empty file for each check that passed."""
BUILTIN_ADVICE = (
    "Correct them, or use Habitat (set simulator.python), which simulates several floors, stairs and "
    "Basis textures. Both need scenes that are Z-up and in metres."
)


def check_scenes(
    context: RunContext,
    episodes_by_scene: Mapping[Path, Sequence[Episode]],
    embodiment: Embodiment,
    render: bool = True,
) -> None:
    """Raises `InputError` unless the run's simulator can simulate each scene and its episodes.

    `render` is whether the scenes' textures are needed.
    """
    if not episodes_by_scene:
        return
    require_scenes(episodes_by_scene)
    uses_builtin = is_builtin(context.simulator)
    if uses_builtin:
        heading = "The built-in simulator cannot simulate these scenes"
        advice = f"\n{BUILTIN_ADVICE}"
    elif context.simulator.startswith("habitat"):
        heading = "Habitat cannot simulate these scenes"
        advice = ""
    else:  # It failed to start, which has been reported.
        return
    problems = []
    for scene, episodes in episodes_by_scene.items():
        problem = _find_problem(uses_builtin, scene, episodes, embodiment, render)
        if problem:
            problems.append(f"{scene}: {problem}")
        if len(problems) == MAX_REPORTED_SCENES:
            break
    if problems:
        suffix = ", and the rest were not checked" if len(problems) == MAX_REPORTED_SCENES else ""
        raise InputError(f"{heading}{suffix}:{format_bullets(problems)}{advice}")


def require_self_contained(scenes: Iterable[Path]) -> None:
    """Raises `InputError` if a glTF scene refers to other files, which a copy of it would lack."""
    problems = []
    for scene in scenes:
        with suppress(*gltf.FORMAT_ERRORS):  # The simulator validates a file that is not glTF 2.
            if scene.suffix.lower() in gltf.SUFFIXES:
                problems += [f"{scene}: {uri!r}" for uri in gltf.GltfFile(scene).list_external_files()]
    if problems:
        raise InputError(
            f"Embed these textures and buffers in their scenes, as .glb does:{format_bullets(problems)}"
        )


def _find_problem(
    uses_builtin: bool, scene: Path, episodes: Sequence[Episode], embodiment: Embodiment, render: bool
) -> str | None:
    files = list_scene_files(scene)
    if not uses_builtin and len(files) > 1:  # It was prepared for Habitat, as Matterport3D and HM3D are.
        return None
    inputs = [embodiment.height, embodiment.radius, render, _hash_routes(episodes)] if uses_builtin else []
    paths = [str(file) for file in files]
    key = hash_json(_hash_check_source(), paths, hash_file_metadata(paths), inputs)
    with suppress(OSError):
        if (get_scratch_directory() / CACHE_DIRECTORY / key).exists():
            return None
    from navigation.scene_checks import backends  # trimesh and scipy take a second to import.

    if uses_builtin:
        problem = backends.find_builtin_problem(download_scene(scene), episodes, embodiment, render)
    else:
        problem = backends.find_habitat_problem(download_scene(scene))
    if not problem:
        with suppress(OSError):  # With a read-only home directory, the check is repeated.
            (get_scratch_directory() / CACHE_DIRECTORY).mkdir(exist_ok=True)
            (get_scratch_directory() / CACHE_DIRECTORY / key).touch()
    return problem


def _hash_routes(episodes: Iterable[Episode]) -> str:
    hasher = hashlib.sha256()
    for episode in episodes:
        hasher.update(pickle.dumps((episode.start, episode.reference_path, episode.goals)))
    return hasher.hexdigest()


@functools.cache
def _hash_check_source() -> str:
    return hash_json([hash_file(path) for path in sorted(Path(navigation.__file__).parent.rglob("*.py"))])
