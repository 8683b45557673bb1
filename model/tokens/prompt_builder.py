"""The token layout of the navigation dialogue, shared by training and the agent."""

import itertools
import json
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from enum import IntEnum
from typing import TypedDict

from tokenizers import Tokenizer

from model.config import ModelConfig
from model.tokens.chunks import PREFIXES
from model.tokens.tree_attention import TokenBranch, TokenTree, build_chain
from prospect.actions import Chunk
from prospect.errors import InputError


class PlaceholderToken(IntEnum):
    """A token ID that marks a position whose embedding does not come from the vocabulary."""

    FRAME = -1
    MEMORY = -2
    QUERY_2D = -3
    QUERY_3D = -4


QUERIES = {"2d": PlaceholderToken.QUERY_2D, "3d": PlaceholderToken.QUERY_3D}


def list_grid_tokens(config: ModelConfig) -> list[int]:
    """Return the placeholders whose tokens have row and column positions, in runs of `grid` x `grid`."""
    if not config.backbone.is_qwen_vl:
        return []
    if config.keyframe_tokens == "one":
        return [PlaceholderToken.FRAME.value]
    return [PlaceholderToken.FRAME.value, PlaceholderToken.MEMORY.value]


@dataclass(frozen=True)
class TokenizedSample:
    """A tree and its labels. A token is predicted at its parent, which need not be the index before it."""

    tree: TokenTree
    sources: list[int]
    """For each of `targets`, the index in `tree` of the token that predicts it."""
    targets: list[int]
    turns: int
    """Number of navigation turns. It is 0 for question answering."""
    turn_sources: list[int]
    """For each turn, the entry of `sources` for its first label. A conversation counts as one turn."""


class Exchange(TypedDict):
    """One question about `frames` new frames, and its answer."""

    frames: int
    question: str
    answer: str


class PromptBuilder:
    """Builds token trees from the templates in `config.prompt`.

    Raises `InputError` unless each action text is a distinct single token.
    """

    def __init__(self, config: ModelConfig, tokenizer: Tokenizer) -> None:
        self.config = config
        self.tokenizer = tokenizer
        # Without the added tokens, so that users' text never becomes a control token.
        literal_definition = json.loads(tokenizer.to_str()) | {"added_tokens": []}
        self._literal_tokenizer = Tokenizer.from_str(json.dumps(literal_definition))
        prompt = config.prompt
        self.actions = [self._encode_action(text) for text in prompt.actions]
        """The token of each action code."""
        frame = [PlaceholderToken.FRAME.value] * config.grid**2
        self._observation = self._compile_template(prompt.observation, "{frame}")(frame)
        first_observation = prompt.first_observation or prompt.observation
        self._first_observation = self._compile_template(first_observation, "{frame}")(frame)
        self._chat_frame = self._compile_template(prompt.chat_frame, "{frame}")(frame)
        keyframe = [PlaceholderToken.MEMORY.value] * config.tokens_per_keyframe
        self._keyframe = self._compile_template(prompt.keyframe, "{frame}")(keyframe)
        self._grid_tokens = list_grid_tokens(config)
        self._memory = self._compile_template(prompt.memory, "{memory}")
        self._opening = self._compile_text_template(prompt.opening, "{instruction}")
        self._question = self._compile_text_template(prompt.question, "{question}")
        self._chat_opening = self._encode_markup(prompt.chat_opening)
        self._closing = self._encode_markup(prompt.closing)
        prefixes = PREFIXES[1:]
        self._prefixes = TokenBranch(
            tokens=[self.actions[prefix[-1]] for prefix in prefixes],
            depths=[len(prefix) - 1 for prefix in prefixes],
            ends=[
                index + sum(other[: len(prefix)] == prefix for other in prefixes)
                for index, prefix in enumerate(prefixes)
            ],
        )

    def build_window_sample(
        self, instruction: str, turns: range, executed: Sequence[Chunk], expert: Sequence[Chunk]
    ) -> TokenizedSample:
        """Return the training sample for `turns` of an episode.

        `executed` and `expert` are indexed by turn. The labels are the expert's. The executed chunks are
        in the trunk, or in branches if `config.action_history` is `masked`.
        """
        tree = TokenTree()
        sources = []
        targets = []
        turn_sources = []
        is_leaky = self.config.prediction.mask == "leaky"
        for turn in turns:
            self._append_observation(tree, instruction, turn)
            label_tokens = self._encode_chunk(expert[turn])
            executed_tokens = self._encode_chunk(executed[turn])
            sources.append(tree.tip)
            turn_sources.append(tree.tip)
            targets += label_tokens
            with self._open_chunk(tree):
                if label_tokens == executed_tokens:
                    sources += tree.extend_trunk(executed_tokens)[:-1]
                else:
                    sources += tree.add_branch(build_chain(label_tokens[:-1]))
                    tree.extend_trunk(executed_tokens)
                if not is_leaky:
                    self._append_queries(tree, 1)
        if is_leaky:
            self._append_queries(tree, len(turns))
        return TokenizedSample(tree, sources, targets, len(turns), turn_sources)

    def build_vqa_sample(self, exchanges: Sequence[Exchange]) -> TokenizedSample:
        """Return the question-answering sample for `exchanges`.

        It has one turn's queries, whose predictions have zero weight: ZeRO silently corrupts weights unless
        every rank runs the same parameters in the same order.
        """
        tree = TokenTree()
        sources = []
        targets = []
        tree.extend_trunk(self._chat_opening)
        for exchange in exchanges:
            self._append_frames(tree, self._chat_frame * exchange["frames"])
            tree.extend_trunk(self._question(exchange["question"]))
            # An answer starts with a space if the action texts do.
            space = " " if self.config.prompt.actions[0].startswith(" ") else ""
            answer = self._encode_literal(space + exchange["answer"])
            label_tokens = answer + self._closing[:1]
            sources += [tree.tip, *tree.extend_trunk(answer + self._closing)][: len(label_tokens)]
            targets += label_tokens
        self._append_queries(tree, 1)
        return TokenizedSample(tree, sources, targets, turns=0, turn_sources=sources[:1])

    def build_turn_input(self, instruction: str, turn: int, cached_count: int, executed: Chunk) -> TokenTree:
        """Return the agent's input after `cached_count` tokens: `executed`, a frame and the 39 prefixes.

        `executed` is omitted in a window's first turn, and if `config.action_history` is `masked`.
        """
        tree = TokenTree(height=self._compute_cached_height(turn, cached_count))
        if turn % self.config.window and self.config.action_history == "visible":
            tree.extend_trunk(self._encode_chunk(executed))
        self._append_observation(tree, instruction, turn)
        tree.add_branch(self._prefixes)
        return tree

    def _open_chunk(self, tree: TokenTree) -> AbstractContextManager[None]:
        """Return the context in which to append an executed chunk and the queries that attend to it."""
        return tree.open_branch() if self.config.action_history == "masked" else nullcontext()

    def _append_observation(self, tree: TokenTree, instruction: str, turn: int) -> None:
        if turn % self.config.window:
            self._append_frames(tree, self._closing + self._observation)
        else:
            tree.extend_trunk(self._opening(instruction))
            keyframe_count = len(self.config.select_keyframes(turn))
            if keyframe_count:
                self._append_frames(tree, self._memory(self._keyframe * keyframe_count))
            self._append_frames(tree, self._first_observation)

    def _append_frames(self, tree: TokenTree, tokens: list[int]) -> None:
        """Append `tokens`, which are complete frames and the text around them, to the trunk."""
        if not self._grid_tokens:
            tree.extend_trunk(tokens)
            return
        grid = self.config.grid
        for token, group in itertools.groupby(tokens):
            run = list(group)
            if token in self._grid_tokens:
                for _ in range(len(run) // grid**2):
                    tree.append_grid(token, grid)
            else:
                tree.extend_trunk(run)

    def _compute_cached_height(self, turn: int, cached_count: int) -> int:
        """Return the depth that follows the `cached_count` trunk tokens before `turn` in its window."""
        config = self.config
        grid_count = turn % config.window if self._grid_tokens else 0
        if grid_count and PlaceholderToken.MEMORY in self._grid_tokens:
            grid_count += len(config.select_keyframes(turn - turn % config.window))
        return cached_count - grid_count * (config.grid**2 - config.grid)

    def _append_queries(self, tree: TokenTree, turn_count: int) -> None:
        settings = self.config.prediction
        chains = [
            [QUERIES[modality].value] * settings.queries * turn_count for modality in settings.modalities
        ]
        joined = [token for tokens in chains for token in tokens]
        if settings.mask == "streaming":
            for tokens in chains:
                tree.add_branch(build_chain(tokens))
        elif settings.mask == "leaky":
            tree.add_branch(build_chain(joined))
        else:
            # Positions are as in `streaming`. `Policy.find_query_peers` lets 2D queries attend to 3D ones.
            depths = list(range(settings.queries)) * len(chains)
            tree.add_branch(build_chain(joined)._replace(depths=depths))

    def _encode_chunk(self, chunk: Chunk) -> list[int]:
        return [self.actions[action] for action in chunk]

    def _encode_markup(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False).ids

    def _encode_literal(self, text: str) -> list[int]:
        return self._literal_tokenizer.encode(text, add_special_tokens=False).ids

    def _compile_template(self, template: str, placeholder: str) -> Callable[[list[int]], list[int]]:
        before, after = map(self._encode_markup, template.split(placeholder))
        return lambda tokens: [*before, *tokens, *after]

    def _compile_text_template(self, template: str, placeholder: str) -> Callable[[str], list[int]]:
        # A tokenizer joins a space to the word after it.
        space = " " if f" {placeholder}" in template else ""
        fill_template = self._compile_template(template, space + placeholder)
        return lambda text: fill_template(self._encode_literal(space + text))

    def _encode_action(self, text: str) -> int:
        tokens = self._encode_markup(text)
        if len(tokens) != 1 or self.config.prompt.actions.count(text) > 1:
            raise InputError(
                f"model.prompt.actions needs four different texts of one token each, "
                f"but {text!r} is {len(tokens)} tokens or is repeated."
            )
        return tokens[0]
