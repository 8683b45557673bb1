"""The plain way to roll out a group: transformers' `generate` with sampling, batched over its rollouts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from model.agent import Agent
from model.chunk_distribution import CHUNK_INDICES, CHUNKS
from model.tokens.prompt_builder import PlaceholderToken
from navigation.simulators import Simulator
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rl.controller import Trace, TurnState
from pipelines.rollout.episode import EpisodeRollout, RolloutConfig
from prospect.actions import CHUNK_LENGTH, Action, Chunk


@torch.no_grad()
def roll_out_group(
    agent: Agent,
    simulator: Simulator,
    tasks: Sequence[EpisodeTask],
    config: RolloutConfig,
    temperature: float,
) -> tuple[list[EpisodeRollout], list[Trace]]:
    """Roll out `tasks`, which have one episode, with the weights and the prompt of `agent`.

    It keeps a KV cache between turns and removes rollouts as they end, but they share no turn.
    """
    simulator.load(tasks[0].scene)
    rollouts = [EpisodeRollout(task, simulator, config) for task in tasks]
    traces = [Trace() for _ in tasks]
    model = agent.prompt_builder.config
    active = list(range(len(tasks)))
    spatial_states: list[Any] = [None] * len(tasks)
    memories: list[Tensor] = []
    while active:
        turn = len(memories)
        frames = torch.from_numpy(simulator.render_frames([rollouts[index].poses[-1] for index in active]))
        spatial, spatial_states = agent.spatial(frames, spatial_states)
        vision_tokens = agent.policy.encode_frames(frames, spatial)
        placeholder_embeddings = {PlaceholderToken.FRAME: vision_tokens}
        if turn and turn % model.window == 0:
            keyframes = [memories[keyframe] for keyframe in model.select_keyframes(turn)]
            placeholder_embeddings[PlaceholderToken.MEMORY] = torch.stack(keyframes, 1)
        memories.append(agent.policy.pool_keyframes(vision_tokens))
        tokens = torch.tensor([_build_tokens(agent, rollouts[index], turn) for index in active])
        embeddings = agent.policy.embed_tokens(tokens, placeholder_embeddings)
        if turn % model.window == 0:
            context = embeddings
            cache = DynamicCache()
        else:
            context = torch.cat([context, embeddings], 1)
        for row, (chunk, log_probability) in enumerate(_sample_chunks(agent, context, cache, temperature)):
            log_probabilities = np.zeros(len(CHUNKS))
            log_probabilities[CHUNK_INDICES[chunk]] = log_probability
            traces[active[row]].states.append(TurnState(frames[row], spatial[row], log_probabilities, 0.0))
            traces[active[row]].chunks.append(chunk)
            rollouts[active[row]].advance(chunk)
        rows = [row for row, index in enumerate(active) if not rollouts[index].outcome]
        if len(rows) < len(active):
            active = [active[row] for row in rows]
            spatial_states = [spatial_states[row] for row in rows]
            memories = [memory[rows] for memory in memories]
            context = context[rows]
            cache.batch_select_indices(torch.tensor(rows, dtype=torch.long))
    return rollouts, traces


def _build_tokens(agent: Agent, rollout: EpisodeRollout, turn: int) -> list[int]:
    executed = rollout.executed[-1] if turn else ()
    tree = agent.prompt_builder.build_turn_input(rollout.task.episode.instruction, turn, 0, executed)
    return tree.tokens[: tree.tip + 1]


def _sample_chunks(
    agent: Agent, context: Tensor, cache: DynamicCache, temperature: float
) -> list[tuple[Chunk, float]]:
    """Return a chunk and its log probability for each row of `context`, and extend `cache` to `context`."""
    actions = agent.prompt_builder.actions
    language: Any = agent.policy.language
    outputs = language.generate(
        inputs_embeds=context,
        attention_mask=torch.ones(context.shape[:2], dtype=torch.long),
        cache=cache,
        max_new_tokens=CHUNK_LENGTH,
        do_sample=True,
        top_k=0,
        temperature=temperature,
        suppress_tokens=sorted(set(range(language.config.vocab_size)).difference(actions)),
        eos_token_id=actions[Action.STOP],
        pad_token_id=actions[Action.STOP],
        output_scores=True,
        return_dict_in_generate=True,
    )
    if outputs.sequences.shape[1] > 1:
        cache.crop(1 - outputs.sequences.shape[1])
    scores = torch.stack(outputs.scores, 1).log_softmax(2).gather(2, outputs.sequences[:, :, None])
    samples = []
    for tokens, log_probabilities in zip(outputs.sequences.tolist(), scores[:, :, 0].tolist(), strict=True):
        chunk = tuple(Action(actions.index(token)) for token in tokens)
        length = chunk.index(Action.STOP) + 1 if Action.STOP in chunk else CHUNK_LENGTH
        samples.append((chunk[:length], sum(log_probabilities[:length])))
    return samples
