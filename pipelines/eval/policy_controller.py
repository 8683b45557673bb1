"""Runs a user's policy class in the rollout loop, and validates what it returns."""

import contextlib
import reprlib
import traceback
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from model.tokens.chunks import PREFIXES, Decision
from pipelines.rollout.controllers import Controller, Proposal
from pipelines.rollout.episode import EpisodeRollout
from prospect.actions import CHUNK_LENGTH, Action, Chunk
from prospect.errors import ProspectError

LOGITS_SHAPE = len(PREFIXES), len(Action)


class NavigationPolicy(Protocol):
    """The interface of a policy class. An optional `finish(state)` is called when an episode has ended."""

    def start(self, instruction: str) -> Any:
        """Return the state of a new episode that follows `instruction`."""

    def step(self, states: Sequence[Any], frames: np.ndarray) -> Sequence[Sequence[int] | Decision]:
        """Return one to four action codes, or a `Decision`, for each of `states`.

        `frames` is uint8 RGB, [states, height, width, 3].
        """


class PolicyError(ProspectError):
    """A policy raised an exception or returned an invalid output."""


class PolicyController(Controller):
    """Keeps one state of `policy` for each rollout. Its errors are `PolicyError`s that mention `name`."""

    def __init__(self, name: str, policy: NavigationPolicy) -> None:
        self._name = name
        self._policy = policy
        self._states: dict[EpisodeRollout, Any] = {}

    @classmethod
    def from_factory(cls, name: str, build_policy: Callable[[], NavigationPolicy]) -> Self:
        """Return a controller of the policy that `build_policy` returns."""
        return cls(name, _call_policy(name, "its constructor", build_policy))

    def propose_chunks(self, rollouts: Sequence[EpisodeRollout], frames: np.ndarray | None) -> list[Proposal]:
        for rollout in rollouts:
            if rollout not in self._states:
                episode = rollout.task.episode
                location = f"`start` for episode {episode.id}"
                self._states[rollout] = _call_policy(
                    self._name, location, self._policy.start, episode.instruction
                )
        states = [self._states[rollout] for rollout in rollouts]
        outputs = _call_policy(self._name, "`step`", self._policy.step, states, frames)
        output_list = _convert_to_list(outputs)
        if output_list is None or len(output_list) != len(rollouts):
            raise PolicyError(
                f"The policy {self._name} returned {reprlib.repr(outputs)} for {len(rollouts)} states. "
                "`step` must return a sequence with one output for each state."
            )
        return list(map(self._parse_output, rollouts, output_list))

    def release_rollouts(self, rollouts: Iterable[EpisodeRollout]) -> None:
        finish = getattr(self._policy, "finish", None)
        for rollout in rollouts:
            if rollout in self._states:
                state = self._states.pop(rollout)
                if finish:
                    _call_policy(self._name, f"`finish` for episode {rollout.task.episode.id}", finish, state)

    def abort_rollouts(self) -> None:
        with contextlib.suppress(PolicyError):  # The error that stopped the loop is the one to report.
            self.release_rollouts(list(self._states))

    def _parse_output(self, rollout: EpisodeRollout, output: Any) -> Proposal:
        if isinstance(output, Decision):
            if _has_valid_logits(output):
                return Proposal.from_decision(output)
            problem = f"a Decision whose logits are not a numpy array of shape {LOGITS_SHAPE} without NaN"
        else:
            chunk = _parse_chunk(output)
            if chunk:
                return Proposal(chunk)
            problem = reprlib.repr(output)
        raise PolicyError(
            f"The policy {self._name} returned {problem} at turn {len(rollout.executed)} of episode "
            f"{rollout.task.episode.id}. Each output must be a Decision, or a sequence of 1 to "
            f"{CHUNK_LENGTH} integers: 0 stop, 1 forward, 2 left, 3 right."
        )


def _call_policy(name: str, location: str, function: Callable[..., Any], *arguments: Any) -> Any:
    try:
        return function(*arguments)
    except ProspectError as error:
        raise PolicyError(f"The policy {name} failed in {location}: {error}") from error
    except (Exception, SystemExit) as error:  # Ray would take an exit for a crash, and retry the task.
        details = "".join(traceback.format_exception(error)).rstrip()
        raise PolicyError(f"The policy {name} failed in {location}.\n{details}") from error


def _convert_to_list(value: Any) -> list[Any] | None:
    """Return the items of a sequence, an array or a tensor, or None if `value` is none of these."""
    items = value.tolist() if hasattr(value, "tolist") else value
    return list(items) if isinstance(items, Sequence) and not isinstance(items, str | bytes) else None


def _parse_chunk(output: Any) -> Chunk | None:
    """Return the actions of `output` up to its first STOP, or None if it is invalid."""
    codes = _convert_to_list(output)
    if not codes or len(codes) > CHUNK_LENGTH or not all(map(_is_action_code, codes)):
        return None
    chunk = tuple(map(Action, codes))
    return chunk[: chunk.index(Action.STOP) + 1] if Action.STOP in chunk else chunk


def _is_action_code(code: Any) -> bool:
    is_integer = isinstance(code, int | np.integer) and not isinstance(code, bool)
    return is_integer and code in range(len(Action))


def _has_valid_logits(decision: Decision) -> bool:
    """A logit of negative infinity is valid if another action is possible."""
    logits = decision.logits
    is_array = isinstance(logits, np.ndarray) and logits.shape == LOGITS_SHAPE and logits.dtype.kind in "fiu"
    return is_array and bool(np.isfinite(logits.max(axis=1)).all())
