"""CUT3R, the paper's spatial encoder."""

from model.config import SpatialConfig
from model.encoders import Encoder
from model.encoders.cut3r.files import check_input_size, read_cut3r
from model.encoders.cut3r.network import Cut3r
from prospect.embodiment import Camera


def estimate_flops(sizes: SpatialConfig, camera: Camera) -> float:
    """Return the FLOPs of CUT3R's forward pass on one frame from `camera`."""
    short_side, long_side = sorted([camera.width, camera.height])
    patch_count = (sizes.image_size / sizes.patch_size) ** 2 * (
        1 if sizes.crop == "square" else short_side / long_side
    )
    decoder_tokens = patch_count + sizes.state_size
    encoder_products = (
        patch_count * sizes.enc_depth * sizes.enc_embed_dim * (12 * sizes.enc_embed_dim + 2 * patch_count)
    )
    decoder_products = (
        decoder_tokens
        * sizes.dec_depth
        * sizes.dec_embed_dim
        * (16 * sizes.dec_embed_dim + 2 * decoder_tokens)
    )
    return 2 * (encoder_products + decoder_products)


ENCODER = Encoder(Cut3r, read_cut3r, lambda sizes: sizes.dec_embed_dim, estimate_flops, check_input_size)
