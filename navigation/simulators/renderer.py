"""Unlit rendering of textured or coloured meshes, as Habitat renders a stage."""

import math
from collections.abc import Sequence
from typing import Any, Self

import moderngl
import numpy as np
import trimesh
from PIL import Image

from navigation.geometry import Pose
from navigation.simulators.child import RENDER_ADVICE, BackendError
from navigation.simulators.devices import list_egl_devices, select_egl_device
from prospect.embodiment import Camera

NEAR_PLANE = 0.01
FAR_PLANE = 1000.0

VERTEX_SHADER = f"""#version 330
uniform vec4 eye;   // position and yaw
uniform vec2 focal;
in vec3 position; in vec2 uv; in vec3 colour;
out vec2 texture_uv; out vec3 tint;
void main() {{
    vec3 p = position - eye.xyz;
    float c = cos(eye.w), s = sin(eye.w), depth = -(s * p.x + c * p.z);
    float z = (depth * {FAR_PLANE + NEAR_PLANE} - {2 * FAR_PLANE * NEAR_PLANE}) / {FAR_PLANE - NEAR_PLANE};
    gl_Position = vec4(focal * vec2(c * p.x - s * p.z, p.y), z, depth);
    texture_uv = uv;
    tint = colour;
}}"""
FRAGMENT_SHADER = """#version 330
uniform sampler2D image;
in vec2 texture_uv; in vec3 tint;
out vec4 pixel;
void main() { pixel = vec4(texture(image, texture_uv).rgb * tint, 1); }"""


class Renderer:
    """Renders one scene into an OpenGL framebuffer. Build it with `open`."""

    def __init__(self, camera: Camera, context: Any, framebuffer: Any, program: Any) -> None:
        self._camera = camera
        self._context = context
        self._framebuffer = framebuffer
        self._program = program
        self._uploaded_meshes: list[tuple[Any, Any]] = []

    @classmethod
    def open(cls, camera: Camera, render_device: str) -> Self:
        """Create an OpenGL context for `camera` on `render_device`, a key of `RENDER_ADVICE`.

        Raises `BackendError` if that device is unavailable.
        """
        try:
            context = moderngl.create_standalone_context(
                backend="egl",
                libgl="libGL.so.1",
                libegl="libEGL.so.1",
                device_index=select_egl_device(list_egl_devices(), render_device),
            )
        except Exception as error:  # moderngl raises nothing more specific.
            advice = RENDER_ADVICE[render_device]
            raise BackendError(f"The simulator cannot render ({error}). {advice}") from None
        context.gc_mode = "auto"
        context.enable(moderngl.DEPTH_TEST | moderngl.CULL_FACE)
        framebuffer = context.simple_framebuffer((camera.width, camera.height))
        framebuffer.use()
        program = context.program(vertex_shader=VERTEX_SHADER, fragment_shader=FRAGMENT_SHADER)
        focal_length = 1 / math.tan(math.radians(camera.hfov) / 2)
        program["focal"].value = focal_length, focal_length * camera.width / camera.height
        return cls(camera, context, framebuffer, program)

    def load(self, meshes: Sequence[trimesh.Trimesh]) -> None:
        """Replace the current scene with `meshes`."""
        self._uploaded_meshes = [self._upload_mesh(mesh) for mesh in meshes]

    def render_frame(self, pose: Pose) -> bytes:
        """Return the RGB frame at `pose`, as the bytes of uint8 [height, width, 3]."""
        x, y, z, yaw = pose
        self._program["eye"].value = x, y + self._camera.elevation, z, yaw
        self._framebuffer.clear()
        for texture, vertices in self._uploaded_meshes:
            texture.use()
            vertices.render()
        bottom_up = np.frombuffer(self._framebuffer.read(), np.uint8).reshape(self._camera.height, -1)
        return bottom_up[::-1].tobytes()

    def _upload_mesh(self, mesh: trimesh.Trimesh) -> tuple[Any, Any]:
        """Return the OpenGL texture and vertex array of `mesh`."""
        image, uv, colour = _extract_appearance(mesh)
        texture = self._context.texture(
            image.size, 3, image.transpose(Image.Transpose.FLIP_TOP_BOTTOM).tobytes()
        )
        texture.build_mipmaps()
        vertices = self._context.buffer(np.hstack([mesh.vertices, uv, colour]).astype("f4"))
        content = [(vertices, "3f 2f 3f", "position", "uv", "colour")]
        indices = self._context.buffer(mesh.faces.astype("i4"))
        return texture, self._context.vertex_array(self._program, content, indices)


def _extract_appearance(mesh: trimesh.Trimesh) -> tuple[Image.Image, np.ndarray, np.ndarray]:
    """Return the texture of `mesh`, and its vertices' texture coordinates [n, 2] and tints [n, 3]."""
    visual = mesh.visual
    vertex_count = len(mesh.vertices)
    image = Image.new("RGB", (1, 1), "white")
    uv = np.zeros((vertex_count, 2))
    if visual.kind != "texture":
        return image, uv, visual.vertex_colors[:, :3] / 255
    material = visual.material
    colour = np.ones((vertex_count, 3))
    if material.baseColorTexture is not None and visual.uv is not None:
        image = material.baseColorTexture.convert("RGB")
        uv = visual.uv
    if material.baseColorFactor is not None:
        colour *= material.baseColorFactor[:3] / 255
    if "color" in visual.vertex_attributes:
        colour *= trimesh.visual.color.to_float(visual.vertex_attributes["color"])[:, :3]
    return image, uv, colour
