"""The checks that apply to a scene on each back end."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from navigation.episodes import Episode
from navigation.scene_checks.layout import find_layout_problem
from navigation.scene_checks.routes import find_route_problem
from navigation.simulators import gltf
from navigation.simulators.child import BackendError
from navigation.simulators.meshes import collect_triangles, load_meshes
from prospect.embodiment import Embodiment


def find_builtin_problem(
    scene: Path, episodes: Iterable[Episode], embodiment: Embodiment, render: bool
) -> str | None:
    """Return why the built-in simulator cannot simulate `episodes` in the file `scene`, or None.

    Textures are checked only if `render` is true.
    """
    try:
        triangles = collect_triangles(load_meshes(scene, textures=render))
        problem = None if has_navmesh(scene) else find_layout_problem(triangles)
        return problem or find_route_problem(triangles, episodes, embodiment)
    except BackendError as error:
        return str(error)


def find_habitat_problem(scene: Path) -> str | None:
    """Return why Habitat would simulate `scene` incorrectly or not at all, or None.

    `scene` must have no companion files, such as a navmesh.
    """
    # Habitat reads more formats than trimesh, and reports the files that it cannot read itself.
    with suppress(BackendError, *gltf.FORMAT_ERRORS):
        if scene.suffix.lower() in gltf.SUFFIXES:
            problem = gltf.GltfFile(scene).find_habitat_problem()
            if problem:
                return f"{problem}."
        return find_layout_problem(collect_triangles(load_meshes(scene, textures=False)))
    return None


def has_navmesh(scene: Path) -> bool:
    """Return whether `scene` has a navmesh. If so it was prepared for Habitat, and its layout is trusted."""
    return scene.with_suffix(".navmesh").is_file()
