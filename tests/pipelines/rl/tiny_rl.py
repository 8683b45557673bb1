"""Tiny `rl` stages on the episodes of the committed house."""

import torch

from model.card import Card
from model.chunk_distribution import CHUNK_INDICES
from model.tokens.rollout_tree import RolloutTreeBuilder
from navigation.episodes import find_scene, read_episodes
from navigation.simulators import SimulatorSettings
from pipelines.config.stages.rl import ReinforcementLearning
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rl.objective import RlModel
from pipelines.rl.spec import RlSpec
from prospect.embodiment import Camera, Embodiment
from tests.support import DATA

EMBODIMENT = Embodiment(camera=Camera(width=40, height=30))
SIMULATOR = SimulatorSettings(backend="builtin")
DEFAULT_SETTINGS = {
    "kind": "rl",
    "episodes": "episodes",
    "checkpoint": "start",
    "steps": 3,
    "groups": 3,
    "group_size": 4,
    "max_steps": 14,
    "rewards": {"distance": {"weight": 1, "settings": {"max_distance": 100}}},
    "learning_rate": 1e-3,
    "simulators": 1,
}


def build_stage(**settings):
    return ReinforcementLearning(**DEFAULT_SETTINGS | settings)


def load_tasks():
    episodes = read_episodes(DATA / "habitat/episodes.json.gz")[:6]
    return [
        EpisodeTask("test", episode, find_scene(DATA / "habitat/scenes", episode.scene))
        for episode in episodes
    ]


def build_spec(config, start, output_directory, **settings):
    stage = build_stage(**settings)
    card = Card.from_model(config, EMBODIMENT)
    teacher_config = config if stage.latent_loss else None
    return RlSpec(
        stage,
        card,
        0,
        stage.steps,
        load_tasks(),
        SIMULATOR,
        teacher_config,
        start=start,
        output_directory=output_directory,
    )


def build_model(tiny, stage):
    """Return an `RlModel` that shares the weights of the `TinyModel`, and its tree builder."""
    tokenizer = tiny.prompt_builder.tokenizer
    builder = RolloutTreeBuilder(tiny.config, tokenizer, stage.needs_all_prefixes, stage.latent_loss)
    model = RlModel(tiny.config, tiny.policy, tiny.training_model.predictors, stage, builder.actions)
    return model.train(), builder


def compute_gradient(loss, model):
    """Return the gradient of `loss` with respect to all trainable parameters of `model`, as one vector."""
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return torch.cat([gradient.flatten() for gradient in gradients])


def list_sampled_log_probabilities(trace):
    pairs = zip(trace.states, trace.chunks, strict=True)
    return [float(state.log_probabilities[CHUNK_INDICES[chunk]]) for state, chunk in pairs]
