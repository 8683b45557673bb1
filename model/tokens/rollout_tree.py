"""The token tree of several rollouts of one episode, in which the turns that they share appear once."""

import collections
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from tokenizers import Tokenizer

from model.config import ModelConfig
from model.tokens.chunks import PREFIXES
from model.tokens.prompt_builder import PromptBuilder
from model.tokens.tree_attention import TokenTree
from prospect.actions import Chunk

State = TypeVar("State", bound=Hashable)

_PREFIX_INDICES = {prefix: index for index, prefix in enumerate(PREFIXES)}


class Transition(NamedTuple, Generic[State]):
    """One turn of a rollout. Rollouts have the same `state` only if the policy's whole input is the same."""

    state: State
    chunk: Chunk
    next_state: State | None
    """None at the rollout's last turn."""


@dataclass
class RolloutTree(Generic[State]):
    """The tokens of one window of some rollouts."""

    tree: TokenTree = field(default_factory=TokenTree)
    states: list[State] = field(default_factory=list)
    """The distinct states, in the order of their frames in `tree`."""
    sources: list[int] = field(default_factory=list)
    """For each of `states` and each of `PREFIXES`, the index in `tree` that scores the next action.

    A prefix that `tree` omits has the index of the empty prefix.
    """
    transitions: list[Transition[State]] = field(default_factory=list)
    """The distinct transitions, in the order of their chunks and prediction queries in `tree`."""


class RolloutTreeBuilder(PromptBuilder):
    """Builds trees that score the sampled chunks or, with `has_all_prefixes`, all chunks of each turn.

    With `has_queries`, the prediction queries follow each sampled chunk.
    """

    def __init__(
        self, config: ModelConfig, tokenizer: Tokenizer, has_all_prefixes: bool, has_queries: bool
    ) -> None:
        super().__init__(config, tokenizer)
        self.has_all_prefixes = has_all_prefixes
        self.has_queries = has_queries

    def build_rollout_tree(
        self, instruction: str, first_turn: int, paths: Sequence[Sequence[Transition[State]]]
    ) -> RolloutTree[State]:
        """Return the tree of `paths`, which start in one state at `first_turn` and lie within its window."""
        result = RolloutTree[State]()
        self._append_state(result, instruction, first_turn, paths)
        return result

    def count_tokens(self, instruction: str, turn: int) -> int:
        """Return the number of tokens that a state at `turn` adds to a tree, without its chunks."""
        tree = TokenTree()
        self._append_observation(tree, instruction, turn)
        return len(tree) + self.has_all_prefixes * len(self._prefixes.tokens)

    def _append_state(
        self,
        result: RolloutTree[State],
        instruction: str,
        turn: int,
        paths: Sequence[Sequence[Transition[State]]],
    ) -> None:
        tree = result.tree
        self._append_observation(tree, instruction, turn)
        result.states.append(paths[0][0].state)
        offset = len(result.sources)
        result.sources += [tree.tip] * len(PREFIXES)
        if self.has_all_prefixes:
            result.sources[offset + 1 :] = tree.add_branch(self._prefixes)
        is_masked = self.config.action_history == "masked"
        continuations = collections.defaultdict(list)
        for path in paths:
            if len(path) > 1:
                continuations[path[0].next_state].append(path[1:])
        transitions = list(dict.fromkeys(path[0] for path in paths))
        for transition in transitions:
            with _open_branch_if(tree, is_masked or transition is not transitions[-1]):
                indices = tree.extend_trunk(self._encode_chunk(transition.chunk))
                for length, index in enumerate(indices[:-1], 1):
                    result.sources[offset + _PREFIX_INDICES[transition.chunk[:length]]] = index
                result.transitions.append(transition)
                if self.has_queries:
                    self._append_queries(tree, 1)
                if not is_masked and transition.next_state in continuations:
                    self._append_state(result, instruction, turn + 1, continuations[transition.next_state])
        if is_masked:  # Later turns do not attend to the chunks, so several chunks can lead to one state.
            for number, next_paths in enumerate(continuations.values(), 1):
                with _open_branch_if(tree, number < len(continuations)):
                    self._append_state(result, instruction, turn + 1, next_paths)


def _open_branch_if(tree: TokenTree, has_later_sibling: bool) -> AbstractContextManager[None]:
    """A last child can extend its parent's branch. Closing a branch takes time linear in its length."""
    return tree.open_branch() if has_later_sibling else nullcontext()
