"""The files of a scene: whether they are complete, their checksum, and local copies."""

from collections.abc import Iterable
from pathlib import Path

from infra.storage.files import download_cached
from prospect.errors import InputError, format_bullets
from prospect.files import LFS_POINTER_PREFIX, hash_file
from prospect.settings import hash_json


def require_scenes(scenes: Iterable[Path]) -> None:
    """Raise an `InputError` that lists those of `scenes` that are missing or incomplete."""
    problems = []
    for scene in sorted(set(scenes)):
        problem = _find_file_problem(scene)
        if problem:
            problems.append(f"{scene} {problem}")
    if problems:
        raise InputError(
            f"Check the scenes directory, or download these again:{format_bullets(problems, 100)}"
        )


def _find_file_problem(scene: Path) -> str | None:
    if not scene.is_file():
        return "does not exist"
    with scene.open("rb", 12) as file:
        header = file.read(12)  # The magic number, the version and the file's length.
    if LFS_POINTER_PREFIX.startswith(header) and header:
        return "is a Git LFS pointer. Run `git lfs pull`"
    is_complete = header[:4] == b"glTF" and int.from_bytes(header[8:], "little") <= scene.stat().st_size
    return None if is_complete or scene.suffix != ".glb" else "is not a complete .glb file"


def list_scene_files(scene: Path) -> list[Path]:
    """Return the existing files among `scene`, its navmesh and its Habitat stage configuration."""
    paths = scene, scene.with_suffix(".navmesh"), scene.with_suffix(".stage_config.json")
    return [path for path in paths if path.is_file()]


def download_scene(scene: Path) -> Path:
    """Return a local path of `scene`, next to the other files of `list_scene_files`."""
    return download_cached(*list_scene_files(scene) or [scene])


def hash_scene(scene: Path) -> str:
    """Return a hash of the content of the files of `list_scene_files`."""
    return hash_json(*map(hash_file, list_scene_files(scene)))
