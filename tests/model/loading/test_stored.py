"""A checkpoint of the first release's demo, and the logits that release gave with it."""

import numpy as np

from model.agent import Agent
from model.card import Card
from model.loading.checkpoint import Checkpoint
from prospect.settings import hash_json
from tests.model.tiny import generate_frames
from tests.support import DATA

CHECKPOINT_DIRECTORY = DATA / "checkpoint"


def compute_logits(agent):
    streams = [agent.start(text) for text in ("turn left and stop at the red sofa", "go forward")]
    return np.array(
        [
            [decision.logits[:4] for decision in agent.step(streams, generate_frames(2, turn))]
            for turn in range(18)
        ]
    )


def test_agent_first_release_checkpoint_reproduces_logits():
    np.testing.assert_allclose(
        compute_logits(Agent.load(CHECKPOINT_DIRECTORY)),
        np.load(CHECKPOINT_DIRECTORY / "logits.npy"),
        atol=1e-3,
    )
    assert Checkpoint.open(CHECKPOINT_DIRECTORY).load_predictors().state_dict()


def test_card_first_release_checkpoint_keeps_fingerprints():
    card = Card.read(CHECKPOINT_DIRECTORY)
    assert (
        Card.from_model(card.model, card.embodiment).teachers == card.teachers == "0f00b6ef8114ba6a8d02391f"
    )
    assert hash_json(card.get_fingerprint_fields()) == "47230558460631fafe7c2bb9"
