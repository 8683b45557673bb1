"""Random initialization of an encoder plugin that has buffers."""

import torch

from model.card import Card
from model.encoders import Encoder
from model.loading.checkpoint import PARTS, Checkpoint, build_checkpoint_layout, save_checkpoint
from model.loading.initialization import init_prompt_builder, init_spatial_encoder, iterate_initial_weights
from prospect.embodiment import Embodiment
from tests.model.tiny import build_config


class BufferedNetwork(torch.nn.BatchNorm1d):
    def __init__(self, _settings):
        super().__init__(3)
        self.register_buffer("indices", torch.tensor([1, 257]))


ENCODER = Encoder(BufferedNetwork, torch.load, lambda _: 3, lambda *_: 0.0)


def test_random_encoder_keeps_constructed_buffers_through_checkpoint(tmp_path):
    config = build_config(precision="bfloat16", spatial={"encoder": f"{__name__}:ENCODER", "vggt": {}})
    weights = (item for part in PARTS for item in iterate_initial_weights(config, part))
    tokenizer = init_prompt_builder(config, []).tokenizer
    card = Card.from_model(config, Embodiment())
    save_checkpoint(tmp_path, card, tokenizer, build_checkpoint_layout(config), weights)
    for encoder in init_spatial_encoder(config), Checkpoint.open(tmp_path).load_spatial_encoder():
        assert encoder.network.running_var.tolist() == [1, 1, 1]
        assert encoder.network.indices.tolist() == [1, 257]
