"""VGGT (arXiv 2503.11651), as a spatial encoder."""

from model.config import SpatialConfig
from model.encoders import Encoder
from model.encoders.vggt.files import check_release, read_vggt
from model.encoders.vggt.network import Vggt
from prospect.embodiment import Camera

MEAN_HISTORY_LENGTH = 9
"""Number of frames received by an average turn of R2R."""


def estimate_flops(
    settings: SpatialConfig, camera: Camera, frames_per_turn: int = MEAN_HISTORY_LENGTH
) -> float:
    """Return the FLOPs of one turn, in which `frames_per_turn` frames pass through the layers."""
    sizes = settings.vggt
    aspect = min(camera.height / camera.width, 1)
    token_count = (sizes.input_width / sizes.patch_size) ** 2 * aspect
    width = sizes.embed_dim
    frame_flops = 2 * token_count * width * (12 * width + 2 * token_count)
    global_flops = 2 * token_count * width * (12 * width + 2 * token_count * MEAN_HISTORY_LENGTH)
    return sizes.dino_depth * frame_flops + frames_per_turn * sizes.depth * (frame_flops + global_flops)


ENCODER = Encoder(
    lambda settings: Vggt(settings.vggt),
    read_vggt,
    lambda settings: 2 * settings.vggt.embed_dim,
    estimate_flops,
    check_release,
)
