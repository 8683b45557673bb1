"""Scene files for tests: edited copies of one house, and buildings made of boxes."""

import json
import struct

import numpy as np
import trimesh

from navigation.geometry import FILE_TO_WORLD
from tests.support import DATA

CASES = DATA / "cases/scenes"
PLAIN = CASES / "plain.glb"


def write_edited_scene(path, edit, source=PLAIN, image=None):
    """`edit(document)` changes the glTF JSON in place, and `image` replaces the first texture's bytes."""
    content = source.read_bytes()
    (json_length,) = struct.unpack_from("<I", content, 12)
    document = json.loads(content[20 : 20 + json_length])
    binary = content[28 + json_length :]
    if image is not None:
        document["images"][0]["bufferView"] = len(document["bufferViews"])
        document["bufferViews"].append({"buffer": 0, "byteOffset": len(binary), "byteLength": len(image)})
        binary += image + bytes(-len(image) % 4)
        document["buffers"][0]["byteLength"] = len(binary)
    edit(document)
    text = json.dumps(document).encode()
    text += b" " * (-len(text) % 4)
    chunks = (
        struct.pack("<I4s", len(text), b"JSON") + text + struct.pack("<I4s", len(binary), b"BIN") + binary
    )
    path.write_bytes(struct.pack("<4sII", b"glTF", 2, 12 + len(chunks)) + chunks)
    return path


def write_transformed_scene(path, source=PLAIN, **transform):
    """`transform` is a glTF node's `rotation` or `scale`, and applies to the whole scene."""

    def add_root(document):
        scene = document["scenes"][0]
        document["nodes"].append({"children": scene["nodes"], **transform})
        scene["nodes"] = [len(document["nodes"]) - 1]

    return write_edited_scene(path, add_root, source)


def build_enclosure(width, depth, height):
    """Return a room's floor, ceiling and walls, each as two opposite corners in world coordinates."""
    return [
        [(0, -0.1, 0), (width, 0, depth)],
        [(0, height, 0), (width, height + 0.1, depth)],
        [(-0.1, 0, 0), (0, height, depth)],
        [(width, 0, 0), (width + 0.1, height, depth)],
        [(0, 0, -0.1), (width, height, 0)],
        [(0, 0, depth), (width, height, depth + 0.1)],
    ]


def write_box_scene(path, boxes):
    """Write a scene of `boxes`, each given by two opposite corners, to `path` and return `path`."""
    mesh = trimesh.util.concatenate([trimesh.creation.box(bounds=np.array(box, float)) for box in boxes])
    mesh.apply_transform(FILE_TO_WORLD.T).export(path)
    return path
