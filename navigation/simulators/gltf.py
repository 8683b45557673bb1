"""Detects glTF features that a simulator lacks. trimesh would load them as zeros, or skip them."""

import base64
import functools
import json
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import unquote

from navigation.simulators.textures import find_decoding_problem, get_compressed_format, is_payload_complete

SUFFIXES = (".glb", ".gltf")
FORMAT_ERRORS = (ValueError, LookupError, TypeError, AttributeError)
FLOAT_COMPONENT = 5126
TRIANGLE_FAN_MODE = 6
DRACO_EXTENSION = "KHR_draco_mesh_compression"
SUPPORTED_EXTENSION_PREFIXES = ("KHR_materials_", "KHR_lights_", "KHR_texture_transform", "EXT_texture_webp")
"""Materials and lights do not affect an unlit frame. A texture's transform is checked where it is used."""
TEXTURE_EXTENSIONS = ("KHR_texture_basisu", "GOOGLE_texture_basis")
GEOMETRY_EXTENSIONS = {
    DRACO_EXTENSION: "Draco",
    "EXT_meshopt_compression": "meshopt",
    "KHR_meshopt_compression": "meshopt",
}
IDENTITY_TRANSFORM = {"offset": [0, 0], "rotation": 0, "scale": [1, 1], "texCoord": 0}

JsonObject = dict[str, Any]


class _JsonChunk(NamedTuple):
    document: JsonObject
    binary_offset: int
    """File offset of the binary data that follows the document in a `.glb` file."""


class GltfFile:
    """A `.glb` or `.gltf` file, read on first use. If it is malformed, methods raise `FORMAT_ERRORS`."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def list_external_files(self) -> list[str]:
        """Return the URIs of the buffers and images that are not embedded."""
        entries = [*self._get_list("buffers"), *self._get_list("images")]
        return [entry["uri"] for entry in entries if not entry.get("uri", "data:").startswith("data:")]

    def find_geometry_problem(self) -> str | None:
        """Return the first feature that would give the built-in simulator wrong triangles, or None."""
        return next(self._find_geometry_problems(), None)

    def find_texture_problem(self) -> str | None:
        """Return the first colour texture that the built-in simulator would render wrongly, or None."""
        return next(self._find_texture_problems(), None)

    def find_habitat_problem(self) -> str | None:
        """Return the first feature that Habitat cannot read, or None. It supports more than trimesh."""
        return next(self._find_habitat_problems(), None)

    @functools.cached_property
    def _json_chunk(self) -> _JsonChunk:
        with self._path.open("rb") as file:
            json_length = -1
            if self._path.suffix.lower() == ".glb":
                header = file.read(20).ljust(20, b"\0")
                magic, version, _, json_length, _ = struct.unpack("<4sIII4s", header)
                if (magic, version) != (b"glTF", 2):
                    raise ValueError("its header is not that of glTF 2")
            document = dict(json.loads(file.read(json_length)))
            return _JsonChunk(document, binary_offset=file.tell() + 8)

    @property
    def _document(self) -> JsonObject:
        return self._json_chunk.document

    def _find_habitat_problems(self) -> Iterator[str]:
        yield from self._find_compressed_geometry()
        for uri in self.list_external_files():
            if not (self._path.parent / unquote(uri)).is_file():
                yield f"its texture or buffer {uri!r} does not exist"
        for label, content in self._read_colour_textures():
            format_name = get_compressed_format(content)
            if format_name:
                if not is_payload_complete(content):
                    yield f"{label} is an empty or truncated {format_name} image"
                continue
            problem = find_decoding_problem(content, allow_16_bit=True)
            if problem:
                yield f"{label} {problem}"

    def _find_compressed_geometry(self) -> Iterator[str]:
        for extension in self._get_list("extensionsRequired"):
            if extension in GEOMETRY_EXTENSIONS:
                yield f"its geometry is compressed with {GEOMETRY_EXTENSIONS[extension]} ({extension})"

    def _find_geometry_problems(self) -> Iterator[str]:
        yield from self._find_compressed_geometry()
        for extension in self._get_list("extensionsRequired"):
            if not extension.startswith((*SUPPORTED_EXTENSION_PREFIXES, *TEXTURE_EXTENSIONS)):
                yield f"it requires the glTF extension {extension}"
        for uri in self.list_external_files():
            yield f"it refers to the external texture or buffer {uri!r}, which must be embedded"
        if any("EXT_mesh_gpu_instancing" in node.get("extensions", {}) for node in self._get_list("nodes")):
            yield "it has instanced meshes (EXT_mesh_gpu_instancing)"
        for primitive in self._list_primitives():
            if primitive.get("mode") == TRIANGLE_FAN_MODE:
                yield "it has triangle fans"
            yield from self._find_attribute_problems(primitive, "POSITION")

    def _find_attribute_problems(self, primitive: JsonObject, attribute: str) -> Iterator[str]:
        accessor = self._document["accessors"][primitive["attributes"][attribute]]
        if "bufferView" not in accessor and DRACO_EXTENSION in primitive.get("extensions", {}):
            yield f"its geometry is compressed with Draco ({DRACO_EXTENSION})"
        if "bufferView" not in accessor or "sparse" in accessor:
            yield f"it has a sparse {attribute} accessor"
        if accessor["componentType"] != FLOAT_COMPONENT:
            yield f"it has a quantized {attribute} accessor"

    def _find_texture_problems(self) -> Iterator[str]:
        for label, content in self._read_colour_textures():
            format_name = get_compressed_format(content)
            if format_name:
                yield f"{label} is compressed as {format_name}"
                continue
            problem = find_decoding_problem(content, allow_16_bit=False)
            if problem:
                yield f"{label} {problem}"
        for primitive in self._list_primitives():
            reference = self._get_colour_texture(primitive)
            if not reference:
                continue
            transform = reference.get("extensions", {}).get("KHR_texture_transform", {})
            if any(transform.get(key, value) != value for key, value in IDENTITY_TRANSFORM.items()):
                yield f"texture {reference['index']} has a transform (KHR_texture_transform)"
            if reference.get("texCoord", 0) or "TEXCOORD_0" not in primitive["attributes"]:
                yield f"texture {reference['index']} is not mapped by TEXCOORD_0"
            else:
                yield from self._find_attribute_problems(primitive, "TEXCOORD_0")

    def _read_colour_textures(self) -> Iterator[tuple[str, bytes]]:
        """Yield a label for error messages and the encoded image of each colour texture that a mesh uses."""
        references = filter(None, map(self._get_colour_texture, self._list_primitives()))
        for index in sorted({reference["index"] for reference in references}):
            image = self._document["images"][_get_image_index(self._document["textures"][index])]
            name = f" ({image['name']!r})" if image.get("name") else ""
            yield f"texture {index}{name}", self._read_image(image)

    def _read_image(self, image: JsonObject) -> bytes:
        if "uri" in image:
            return self._read_uri(image["uri"])
        view = self._document["bufferViews"][image["bufferView"]]
        offset = view.get("byteOffset", 0)
        uri = self._document["buffers"][view["buffer"]].get("uri")
        if uri:
            return self._read_uri(uri)[offset : offset + view["byteLength"]]
        with self._path.open("rb") as file:
            file.seek(self._json_chunk.binary_offset + offset)
            return file.read(view["byteLength"])

    def _read_uri(self, uri: str) -> bytes:
        if uri.startswith("data:"):
            return base64.b64decode(uri.partition("base64,")[2])
        return (self._path.parent / unquote(uri)).read_bytes()

    def _get_colour_texture(self, primitive: JsonObject) -> JsonObject | None:
        if "material" not in primitive:
            return None
        material = self._document["materials"][primitive["material"]]
        specular = material.get("extensions", {}).get("KHR_materials_pbrSpecularGlossiness", {})
        metallic = material.get("pbrMetallicRoughness", {})
        return specular.get("diffuseTexture") or metallic.get("baseColorTexture")

    def _list_primitives(self) -> list[JsonObject]:
        return [primitive for mesh in self._get_list("meshes") for primitive in mesh["primitives"]]

    def _get_list(self, key: str) -> list[Any]:
        return self._document.get(key, [])


def _get_image_index(texture: JsonObject) -> int:
    """Return the image that trimesh would use or, if it has none, the one that an extension names."""
    extensions = texture.get("extensions", {})
    candidates = [extensions.get("EXT_texture_webp", {}), texture, *extensions.values()]
    return next((candidate for candidate in candidates if "source" in candidate), texture)["source"]
