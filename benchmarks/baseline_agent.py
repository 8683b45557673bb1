"""The baseline agent: eager encoders, then transformers' `generate` with a KV cache, for one episode."""

from typing import Any, Self

import numpy as np
import torch
from transformers import DynamicCache

from model.agent import Agent, Stream
from model.tokens.prompt_builder import PlaceholderToken
from prospect.actions import CHUNK_LENGTH, Action, Chunk


class BaselineAgent:
    """Uses the product's weights and prompt and, like the product, encodes each frame once."""

    def __init__(self, agent: Agent, stream: Stream) -> None:
        self._agent = agent
        self._stream = stream
        self._context: list[torch.Tensor] = []
        self._cache = DynamicCache()

    @classmethod
    def start(cls, agent: Agent, instruction: str) -> Self:
        """Start an episode. This moves the output head of `agent` to its device, as `generate` needs it."""
        agent.policy.language.to(agent.device)
        return cls(agent, agent.start(instruction))

    @torch.inference_mode()
    @torch.compiler.set_stance("force_eager")
    def step(self, frame: np.ndarray, executed: Chunk) -> Chunk:
        """Return the chunk for `frame`, uint8 [height, width, 3]. `executed` is the previous turn's chunk."""
        agent = self._agent
        stream = self._stream
        config = agent.prompt_builder.config
        actions = agent.prompt_builder.actions
        language: Any = agent.policy.language
        pixels = torch.tensor(frame[None], device=agent.device)
        spatial, (stream.spatial,) = agent.spatial(pixels, [stream.spatial])
        vision_tokens = agent.policy.encode_frames(pixels, spatial)

        tree = agent.prompt_builder.build_turn_input(stream.instruction, stream.turn, 0, executed)
        tokens = torch.tensor(tree.tokens[: tree.tip + 1], device=agent.device)
        embeddings = language.get_input_embeddings()(tokens.clamp(min=0))
        embeddings[tokens == PlaceholderToken.FRAME] = vision_tokens[0]
        if stream.turn % config.window == 0:
            self._context = []
            self._cache = DynamicCache()
            keyframes = [stream.memory[turn] for turn in config.select_keyframes(stream.turn)]
            if keyframes:
                embeddings[tokens == PlaceholderToken.MEMORY] = torch.cat(keyframes)
        stream.memory += agent.policy.pool_keyframes(vision_tokens)
        self._context.append(embeddings)

        context = torch.cat(self._context)[None]
        generated_tokens = language.generate(
            inputs_embeds=context,
            attention_mask=torch.ones(context.shape[:2], dtype=torch.long, device=agent.device),
            past_key_values=self._cache,
            max_new_tokens=CHUNK_LENGTH,
            do_sample=False,
            prefix_allowed_tokens_fn=lambda *_: actions,
            eos_token_id=actions[Action.STOP],
            pad_token_id=0,
        )[0].tolist()
        if len(generated_tokens) > 1:
            self._cache.crop(1 - len(generated_tokens))
        return tuple(Action(actions.index(token)) for token in generated_tokens)
