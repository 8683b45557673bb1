"""The streaming agent of equations 1 and 3. It is batched over episodes, with one forward pass per turn."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from model.cuda_graphs import EagerExecutor, create_default_executor
from model.kv_cache import (
    BLOCK_SIZE,
    CacheRange,
    CacheWrite,
    KVCache,
    TokenLayout,
    build_token_layout,
    round_up_to_block,
)
from model.loading.checkpoint import Checkpoint
from model.modules.policy import Policy
from model.modules.spatial import SpatialEncoder, SpatialEncoderState
from model.tokens.chunks import PREFIXES, Decision
from model.tokens.prompt_builder import PlaceholderToken, PromptBuilder
from prospect.actions import CHUNK_LENGTH, Action, Chunk
from prospect.embodiment import Camera

MIN_PADDED_TOKENS = 2 * BLOCK_SIZE
"""Minimum token count for which a CUDA graph is recorded. At the paper's size, a turn has 249 tokens."""
LONG_INSTRUCTION = "go " * 400
"""As long as RxR's long instructions. The KV cache is reserved for windows that start with it."""
CACHE_GROWTH_FACTOR = 1.5


@dataclass(eq=False)
class Stream:
    """The state of one episode. Any streams of the same agent can be stepped in one batch."""

    instruction: str
    executed: Chunk = ()
    """The chunk chosen for the last frame. Replace it if a different chunk was executed."""
    memory: list[Tensor] = field(default_factory=list)
    """The pooled tokens of every frame so far, from which keyframes are selected."""
    spatial: SpatialEncoderState | None = None
    cache_range: CacheRange | None = None
    """The current window's part of the agent's KV cache. Dropping the stream frees it."""
    cached_count: int = 0
    """Number of trunk tokens stored in `cache_range`."""
    spatial_latents: Tensor | None = None
    """F^3D of the last frame, [grid x grid, spatial width]."""

    @property
    def turn(self) -> int:
        """Index of the next turn, which equals the number of frames received."""
        return len(self.memory)


class Agent:
    """Maps each stream's next RGB frame to an action chunk.

    `executor` defaults to CUDA graphs on a GPU. The policy's output head may be on any device.
    """

    def __init__(
        self,
        policy: Policy,
        spatial: SpatialEncoder,
        prompt_builder: PromptBuilder,
        executor: EagerExecutor | None = None,
    ) -> None:
        self.policy = policy
        self.spatial = spatial
        self.prompt_builder = prompt_builder
        norm_weight = policy.decoder.norm.weight
        self.device: torch.device = norm_weight.device
        self.kv_cache = KVCache(policy.cache_shape, norm_weight.dtype, self.device)
        head = policy.language.get_output_embeddings().weight.detach()
        self._action_head = head[prompt_builder.actions].to(self.device, torch.float32)
        longest_turn = prompt_builder.build_turn_input("", 1, 0, (Action.FORWARD,) * CHUNK_LENGTH)
        self._later_turns_length = (prompt_builder.config.window - 1) * (longest_turn.tip + 1)
        self.executor = create_default_executor(self.device) if executor is None else executor
        self.executor.prepare_modules(policy, spatial)  # Compilation is deferred until the first call.

    @staticmethod
    def load(checkpoint_directory: Path, device: str = "cpu") -> "Agent":
        """Verify the checkpoint in `checkpoint_directory` and return its agent on `device`."""
        checkpoint = Checkpoint.open(checkpoint_directory)
        policy = checkpoint.load_policy().move_for_inference(device)
        return Agent(policy, checkpoint.load_spatial_encoder().to(device), checkpoint.load_prompt_builder())

    def start(self, instruction: str) -> Stream:
        """Return the state of a new episode that follows `instruction`."""
        return Stream(instruction)

    def fork_stream(self, stream: Stream) -> Stream:
        """Return a copy of `stream` that continues independently of it."""
        fork = replace(stream, memory=list(stream.memory))
        if stream.cache_range:
            fork.cache_range = self.kv_cache.allocate_range(
                stream.cache_range.stop - stream.cache_range.start
            )
            self._reserve_cache(fork.cache_range.stop)
            self.kv_cache.copy_tokens(stream.cache_range, fork.cache_range, stream.cached_count)
        return fork

    @torch.no_grad()
    def warm_up(self, camera: Camera, streams: int = 1) -> float:
        """Compile and allocate for up to `streams` concurrent episodes. Returns the elapsed seconds."""
        start_time = time.monotonic()
        batch_sizes = [1]
        if self.executor.records_graphs:
            # A pass before the cache grows makes its capacity symbolic, so later growth compiles nothing.
            self._compute_logits(build_token_layout([], MIN_PADDED_TOKENS), {})
            config = self.prompt_builder.config
            first_turn = self.prompt_builder.build_turn_input(
                LONG_INSTRUCTION, config.window * config.keyframes, 0, ()
            )
            window_length = round_up_to_block(len(first_turn) + self._later_turns_length)
            self._reserve_cache(BLOCK_SIZE + streams * window_length)
            for length in range(self.executor.max_tokens, MIN_PADDED_TOKENS - 1, -BLOCK_SIZE):
                self._compute_logits(build_token_layout([], length), {})
            batch_sizes = [batch_size for batch_size in (1, 8, 4, 2) if batch_size <= streams]
        for batch_size in batch_sizes:
            frames = np.zeros((batch_size, camera.height, camera.width, 3), np.uint8)
            self.step([self.start("go") for _ in range(batch_size)], frames)
        return time.monotonic() - start_time

    @torch.no_grad()
    def step(self, streams: Sequence[Stream], frames: np.ndarray) -> list[Decision]:
        """Return one decision per stream. `frames` is uint8 RGB, [streams, height, width, 3].

        If the step raises, every stream is left unchanged.
        """
        pixels = torch.from_numpy(np.require(frames, requirements=("C", "W"))).to(self.device)
        spatial, spatial_states = self.spatial(pixels, [stream.spatial for stream in streams], self.executor)
        vision_tokens = self.executor(self.policy.encode_frames, pixels, spatial)
        memories = [tokens.clone() for tokens in self.policy.pool_keyframes(vision_tokens)]
        writes = [self._plan_write(stream) for stream in streams]
        self._reserve_cache(max(write.cache_range.stop for write in writes))
        pass_logits = [
            self._run_pass(streams[span], writes[span], vision_tokens[span])
            for span in self._split_passes(writes)
        ]
        logits = torch.cat(pass_logits).cpu().numpy()  # This is the only device synchronization.

        decisions = []
        offset = 0
        for stream, write, spatial_latents, spatial_state, memory in zip(
            streams, writes, spatial, spatial_states, memories, strict=True
        ):
            # The last trunk token scores the empty prefix, and the other prefixes follow it.
            start = offset + write.tree.tip
            decision = Decision(logits[start : start + len(PREFIXES)].copy())
            decisions.append(decision)
            offset += len(write.tree)
            stream.spatial = spatial_state
            stream.spatial_latents = spatial_latents
            stream.executed = decision.chunk
            stream.memory.append(memory)
            if stream.turn % self.prompt_builder.config.window:
                stream.cache_range = write.cache_range
                stream.cached_count = write.cached_count + write.tree.tip + 1
            else:
                stream.cache_range = None
                stream.cached_count = 0
        return decisions

    def _plan_write(self, stream: Stream) -> CacheWrite:
        """Return the stream's next tokens. A window's first turn allocates a range for all its turns."""
        tree = self.prompt_builder.build_turn_input(
            stream.instruction, stream.turn, stream.cached_count, stream.executed
        )
        cache_range = stream.cache_range or self.kv_cache.allocate_range(len(tree) + self._later_turns_length)
        return CacheWrite(tree, cache_range, stream.cached_count)

    def _reserve_cache(self, capacity: int) -> None:
        if capacity > self.kv_cache.capacity:
            self.executor.discard_graphs(self._run_decoder)
            self.kv_cache.grow_to(max(capacity, int(CACHE_GROWTH_FACTOR * self.kv_cache.capacity)))

    def _split_passes(self, writes: Sequence[CacheWrite]) -> Iterator[slice]:
        """Yield slices of `writes` that each have at most the executor's `max_tokens` tokens."""
        start = 0
        token_count = 0
        for index, write in enumerate(writes):
            if token_count and token_count + len(write.tree) > self.executor.max_tokens:
                yield slice(start, index)
                start = index
                token_count = 0
            token_count += len(write.tree)
        yield slice(start, None)

    def _run_pass(
        self, streams: Sequence[Stream], writes: Sequence[CacheWrite], vision_tokens: Tensor
    ) -> Tensor:
        """Return the action logits at every new token of `writes`, [tokens, actions]."""
        placeholder_embeddings = {PlaceholderToken.FRAME: vision_tokens}
        keyframes = [
            stream.memory[turn]
            for stream in streams
            if not stream.cache_range
            for turn in self.prompt_builder.config.select_keyframes(stream.turn)
        ]
        if keyframes:
            placeholder_embeddings[PlaceholderToken.MEMORY] = torch.stack(keyframes)
        token_count = sum(len(write.tree) for write in writes)
        length = token_count
        if self.executor.records_graphs:
            length = max(round_up_to_block(token_count), MIN_PADDED_TOKENS)
        return self._compute_logits(build_token_layout(writes, length), placeholder_embeddings)[:token_count]

    def _compute_logits(
        self, layout: TokenLayout, placeholder_embeddings: dict[PlaceholderToken, Tensor]
    ) -> Tensor:
        layout = TokenLayout(*(values.to(self.device, non_blocking=True) for values in layout))
        embeddings = self.policy.embed_tokens(layout.tokens, placeholder_embeddings)
        return self.executor(self._run_decoder, embeddings, *layout)[0]

    def _run_decoder(self, embeddings: Tensor, *layout_fields: Tensor) -> Tensor:
        layout = TokenLayout(*layout_fields)
        caches = self.kv_cache.build_layer_caches(layout, use_flex=self.executor.records_graphs)
        hidden = self.policy.run_decoder(embeddings, layout.tokens, layout.depths, caches)
        return hidden.float() @ self._action_head.T
