"""Evaluates an agent in the calling process, without Ray and without writing files."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from navigation.simulators import Simulator
from pipelines.config.stages.evaluation import EvalProtocolConfig, Lighting
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.eval.protocol import build_rollout_config, swap_instructions
from pipelines.eval.results import EvalResult
from pipelines.eval.scoring import score_rollouts
from pipelines.eval.storage import split_episodes
from pipelines.rollout.controllers import Controller
from pipelines.rollout.loop import roll_out
from pipelines.rollout.rows import limit_failures
from pipelines.rollout.worker import order_rows, sort_by_scene
from prospect.embodiment import Embodiment

if TYPE_CHECKING:
    from model.agent import Agent


def evaluate_agent(
    agent: "Agent | Controller",
    tasks: Sequence[EpisodeTask],
    simulators: Sequence[Simulator],
    embodiment: Embodiment,
    protocol: EvalProtocolConfig,
    lighting: Lighting = "day",
    seed: int = 0,
    episode_count: int | None = None,
) -> EvalResult:
    """Roll out `tasks` with `agent` in lockstep, and return their scores in the same order.

    `simulators` were started with `embodiment`, and stay open. `seed` determines the noise of `lighting`
    and the instructions of `control: shuffled`. Raises `ProspectError` if the simulators fail on more
    episodes than a stage of `episode_count` episodes allows. That defaults to the number of `tasks`.
    """
    tables = []
    if tasks:
        if protocol.control == "shuffled":
            tasks = swap_instructions(tasks, seed)
        config = build_rollout_config(protocol, lighting, seed)
        rollouts = roll_out(sort_by_scene(tasks), simulators, agent, config, protocol.batch)
        tables.append(order_rows(score_rollouts(protocol, embodiment.step, rollouts), tasks))
    episodes, failures = split_episodes(tables)
    limit_failures(failures, episode_count or len(tasks))
    conditions = protocol.get_fingerprint_fields() | {
        "simulator": simulators[0].name,
        "embodiment": embodiment.get_fingerprint_fields(),
        "lighting": lighting,
        "seed": seed,
    }
    return EvalResult("eval", episodes, conditions, not failures, len(failures), failures)
