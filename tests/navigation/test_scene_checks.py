"""Scene checks name the cause for each kind of unsupported scene, and accept valid scenes."""

import io
import math
import shutil
import struct
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from navigation.episodes import Episode, read_episodes
from navigation.generate.houses import House
from navigation.scene_checks.backends import find_builtin_problem, find_habitat_problem
from navigation.simulators import Simulator, SimulatorError, SimulatorSettings
from prospect.embodiment import Embodiment
from tests.scene_builders import (
    CASES,
    PLAIN,
    build_enclosure,
    write_box_scene,
    write_edited_scene,
    write_transformed_scene,
)
from tests.support import DATA, get_public_path

HOUSE = DATA / "habitat/scenes/house/house.glb"
SINE = math.sqrt(0.5)
ROTATIONS = {
    "Y-up": [-SINE, 0, 0, SINE],
    "Y-down": [SINE, 0, 0, SINE],
    "X-up": [0, SINE, 0, SINE],
    "Z-down": [1, 0, 0, 0],
}
CORRIDOR = build_enclosure(12, 3, 2.8)
CROSSING = Episode("7", "", "Go.", (1, 0, 1.5, 0), ((11, 0, 1.5),), ())


def find_problem(scene, episodes=(), render=True):
    return find_builtin_problem(scene, episodes, Embodiment(), render)


def get_source(name):
    sources = {"plain": PLAIN, "house": HOUSE, "twofloor": CASES / "twofloor.glb"}
    return sources.get(name) or get_public_path("scenes/small_house/small_house.glb")


def encode_image(pixels, image_format):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, image_format)
    return buffer.getvalue()


def get_texture_reference(document):
    return document["materials"][0]["pbrMetallicRoughness"]["baseColorTexture"]


def get_primitive(document):
    return document["meshes"][0]["primitives"][0]


NOISE = np.random.default_rng(0).integers(256, size=(64, 64, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    "name", ["plain", "house", "twofloor", pytest.param("small_house", marks=pytest.mark.integration)]
)
def test_valid_scene_without_navmesh_passes(name, tmp_path):
    scene = shutil.copy(get_source(name), tmp_path / "scene.glb")
    episodes = read_episodes(DATA / "habitat/episodes.json.gz") if name == "house" else ()
    assert find_problem(scene, episodes) is None
    assert find_habitat_problem(scene) is None


def test_generated_houses_pass(tmp_path):
    for seed in range(12):
        (tmp_path / "house.glb").write_bytes(House.from_seed(seed, 2 + seed % 3).export_glb())
        assert find_problem(tmp_path / "house.glb") is None


@pytest.mark.parametrize(
    "boxes",
    [
        build_enclosure(30, 1.4, 2.6),
        build_enclosure(30, 2.2, 3.2),
        build_enclosure(2.5, 2.5, 3),
        [*build_enclosure(40, 25, 9), *([(x, 0, 0), (x + 1, 1.2, 25)] for x in (10, 20, 30))],
        [[(0, -0.1, 0), (10, 0, 10)]],
        [*build_enclosure(10, 9, 2.6), [(0, -3.1, 0), (10, -3, 2.5)], [(0, -3, 0), (10, 0, 0.1)]],
    ],
    ids=["narrow corridor", "tall corridor", "closet", "warehouse", "plane", "cellar"],
)
def test_unusually_shaped_scene_passes(boxes, tmp_path):
    assert find_problem(write_box_scene(tmp_path / "scene.glb", boxes)) is None


@pytest.mark.parametrize(
    ("name", "orientation"),
    [
        *(("plain", orientation) for orientation in ROTATIONS),
        *((name, "Y-up") for name in ("house", "twofloor")),
        pytest.param("small_house", "Y-up", marks=pytest.mark.integration),
        ("house", "Z-down"),
    ],
)
def test_rotated_scene_is_named_on_both_backends(name, orientation, tmp_path):
    scene = write_transformed_scene(tmp_path / "a.glb", get_source(name), rotation=ROTATIONS[orientation])
    assert f"it is {orientation}" in find_problem(scene)
    assert f"it is {orientation}" in find_habitat_problem(scene)


@pytest.mark.parametrize(
    ("name", "scale"),
    [
        *(("plain", scale) for scale in (1000, 100, 39.37, 10, 3.281, 0.0254, 0.01)),
        ("house", 3.281),
        ("small_house", 100),
        ("small_house", 3.281),
    ],
)
def test_scaled_scene_names_units_on_both_backends(name, scale, tmp_path):
    scene = write_transformed_scene(tmp_path / "a.glb", get_source(name), scale=[scale] * 3)
    assert "units must be metres" in find_problem(scene)
    assert "units must be metres" in find_habitat_problem(scene)


def test_navmesh_overrides_estimated_units_but_not_the_size_limit(tmp_path):
    (tmp_path / "a.navmesh").touch()
    assert find_problem(write_box_scene(tmp_path / "a.glb", build_enclosure(5, 5, 30))) is None
    assert "limit is 40,000 square metres" in find_problem(shutil.copy(CASES / "cm.glb", tmp_path / "a.glb"))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (
            lambda document: document.update(extensionsRequired=["EXT_meshopt_compression"]),
            "compressed with meshopt",
        ),
        (
            lambda document: document.update(extensionsRequired=["KHR_mesh_quantization"]),
            "KHR_mesh_quantization",
        ),
        (
            lambda document: document["nodes"][0].update(extensions={"EXT_mesh_gpu_instancing": {}}),
            "instanced",
        ),
        (lambda document: document["accessors"][1].update(sparse={}), "sparse POSITION"),
        (lambda document: document["accessors"][2].update(componentType=5123), "quantized TEXCOORD_0"),
        (lambda document: get_primitive(document).update(mode=6), "triangle fans"),
        (lambda document: get_primitive(document)["attributes"].pop("TEXCOORD_0"), "texture 0 is not mapped"),
        (lambda document: get_texture_reference(document).update(texCoord=1), "texture 0 is not mapped"),
        (
            lambda document: get_texture_reference(document).update(
                extensions={"KHR_texture_transform": {"scale": [2, 2]}}
            ),
            "texture 0 has a transform",
        ),
        (
            lambda document: document.update(images=[{"uri": "wall.png"}]),
            "external texture or buffer 'wall.png'",
        ),
        (lambda document: document["accessors"][1].update(count=10**6), "not a complete .glb"),
        (lambda document: document.update(textures=[]), "not a complete .glb"),
    ],
)
def test_unsupported_gltf_feature_is_named(edit, message, tmp_path):
    assert message in find_problem(write_edited_scene(tmp_path / "a.glb", edit))


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (bytes(100), "is not a PNG, JPEG or WebP image"),
        (encode_image(NOISE, "PNG")[:5000], "cannot be decoded"),
        (encode_image(NOISE, "JPEG")[:1500], "cannot be decoded"),
        (encode_image(NOISE[..., 0].astype(np.uint16) * 257, "PNG"), "is 16-bit greyscale"),
    ],
    ids=["zeros", "truncated PNG", "truncated JPEG", "16-bit"],
)
def test_unreadable_texture_is_named_only_if_rendered(image, message, tmp_path):
    scene = write_edited_scene(
        tmp_path / "a.glb", lambda document: document["images"][0].update(name="oak"), image=image
    )
    assert f"texture 0 ('oak') {message}" in find_problem(scene)
    assert find_problem(scene, render=False) is None


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("ktx2", "texture 0 is an empty or truncated KTX2 image"),
        ("basis", "texture 0 is an empty or truncated Basis image"),
        ("draco", "compressed with Draco"),
    ],
)
def test_habitat_unreadable_scene_is_named(name, message):
    assert message in find_habitat_problem(CASES / f"{name}.glb")


@pytest.mark.parametrize(
    "image",
    [
        b"\xabKTX 20".ljust(80, b"\0") + struct.pack("<3Q", 104, 16, 0) + bytes(16),
        struct.pack("<2s3HI", b"sB", 19, 77, 0, 23).ljust(100, b"\0"),
        encode_image(NOISE, "PNG"),
    ],
    ids=["KTX2", "Basis", "PNG"],
)
def test_habitat_texture_passes_unless_truncated(image, tmp_path):
    scene = tmp_path / "a.glb"
    assert find_habitat_problem(write_edited_scene(scene, lambda _: None, image=image)) is None
    truncated = image[: int(0.9 * len(image))]
    assert "truncated" in find_habitat_problem(write_edited_scene(scene, lambda _: None, image=truncated))


def test_habitat_external_texture_passes_only_if_it_exists(tmp_path):
    scene = write_edited_scene(
        tmp_path / "a.glb", lambda document: document.update(images=[{"uri": "oak%20wall.png"}])
    )
    assert "'oak%20wall.png' does not exist" in find_habitat_problem(scene)
    (tmp_path / "oak wall.png").write_bytes(encode_image(NOISE, "PNG"))
    assert find_habitat_problem(scene) is None


def test_optional_extensions_with_fallbacks_pass(tmp_path):
    def add_extensions(document):
        document["extensionsRequired"] = ["KHR_materials_unlit", "KHR_texture_transform"]
        document["images"].append({"bufferView": 0, "mimeType": "image/ktx2"})
        document["textures"][0]["extensions"] = {"KHR_texture_basisu": {"source": 1}}
        document["materials"][0]["normalTexture"] = {"index": 1}
        document["textures"].append({"source": 1})
        get_texture_reference(document)["extensions"] = {"KHR_texture_transform": {"scale": [1.0, 1.0]}}

    assert find_problem(write_edited_scene(tmp_path / "a.glb", add_extensions)) is None


@pytest.mark.integration
def test_simulator_load_compressed_or_oversized_scene_is_rejected():
    with Simulator.start(SimulatorSettings(backend="builtin"), Embodiment()) as simulator:
        for name, message in {"ktx2": "KTX2", "basis": "Basis", "draco": "Draco", "cm": "units"}.items():
            with pytest.raises(SimulatorError, match=message):
                simulator.load(CASES / f"{name}.glb")


@pytest.mark.parametrize(
    ("boxes", "changes", "message"),
    [
        ([], {"goals": ((11, 3, 1.5),)}, "episode 7 reaches y = 3.00 m, on another floor"),
        ([], {"reference_path": ((6, -1, 1.5),)}, "episode 7 reaches y = -1.00 m"),
        ([], {"start": (100, 0, 150, 0)}, "episode 7 starts at (100.00, 0.00, 150.00)"),
        ([[(4, 0, 0), (8, 0.15, 3)], [(5, 0, 0), (7, 0.3, 3)]], {}, "only over steps"),
        (
            [[(7, 0, 0), (12, 0.15, 3)], [(8, 0, 0), (12, 0.3, 3)]],
            {"goals": ((11, 0.3, 1.5),)},
            "only over steps",
        ),
    ],
    ids=["upper goal", "lower waypoint", "start outside", "steps between", "split level"],
)
def test_episode_that_leaves_the_floor_is_named(boxes, changes, message, tmp_path):
    scene = write_box_scene(tmp_path / "a.glb", CORRIDOR + boxes)
    assert message in find_problem(scene, [replace(CROSSING, **changes)])


@pytest.mark.parametrize(
    "box", [[(5, 0, 0), (7, 0.15, 3)], [(6, 0, 0), (6.1, 2.8, 3)]], ids=["threshold", "wall"]
)
def test_episode_over_a_threshold_or_behind_a_wall_passes(box, tmp_path):
    assert find_problem(write_box_scene(tmp_path / "a.glb", [*CORRIDOR, box]), [CROSSING]) is None
