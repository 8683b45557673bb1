"""A scene file's meshes, as the built-in simulator reads them."""

from pathlib import Path

import numpy as np
import trimesh

from navigation.geometry import FILE_TO_WORLD
from navigation.simulators import gltf
from navigation.simulators.child import BackendError


def load_meshes(scene: Path, *, textures: bool) -> list[trimesh.Trimesh]:
    """Return the meshes of `scene` in world coordinates, with their materials if `textures` is true.

    Raises `BackendError` if the file is corrupt, or uses a feature that would be simulated incorrectly.
    """
    try:
        problem = _find_gltf_problem(scene, textures)
        meshes = [] if problem else _read_meshes(scene, textures)
    except MemoryError:
        raise
    except Exception as error:  # trimesh raises a dozen types, assertions included, for a malformed file.
        raise BackendError(f"this is not a complete .glb file with triangles in it ({error!r}).") from None
    if problem:
        raise BackendError(f"{problem}.")
    if textures and any(map(_has_non_gltf_material, meshes)):
        raise BackendError("its textures and materials are not glTF's.")
    return meshes


def collect_triangles(meshes: list[trimesh.Trimesh]) -> np.ndarray:
    """Return the triangles of all `meshes`, as [n, 3 corners, xyz]."""
    return np.concatenate([mesh.triangles for mesh in meshes])


def _find_gltf_problem(scene: Path, textures: bool) -> str | None:
    if scene.suffix.lower() not in gltf.SUFFIXES:
        return None
    file = gltf.GltfFile(scene)
    return file.find_geometry_problem() or (file.find_texture_problem() if textures else None)


def _read_meshes(scene: Path, textures: bool) -> list[trimesh.Trimesh]:
    parts = trimesh.load_scene(scene, skip_materials=not textures).apply_transform(FILE_TO_WORLD).dump()
    meshes = [part for part in parts if isinstance(part, trimesh.Trimesh)]
    if not np.isfinite(collect_triangles(meshes)).all():
        raise ValueError("a vertex is not finite")
    return meshes


def _has_non_gltf_material(mesh: trimesh.Trimesh) -> bool:
    is_textured = mesh.visual.kind == "texture"
    return is_textured and not isinstance(mesh.visual.material, trimesh.visual.material.PBRMaterial)
