"""One rank's reinforcement learning loop. Its only state is the weights, the optimizer and the curves."""

import functools
import gc
import logging
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Self

import torch
from torch import distributed

from infra.storage.files import download_cached
from model.agent import Agent
from model.cuda_graphs import EAGER_EXECUTOR
from model.loading.checkpoint import Checkpoint
from model.tokens.rollout_tree import RolloutTreeBuilder
from navigation.simulators import Simulator
from pipelines.core.curves import read_history
from pipelines.rl.caching_simulator import CachingSimulator
from pipelines.rl.collector import Collection, GroupCollector
from pipelines.rl.frozen_encoders import FrozenEncoders
from pipelines.rl.objective import RlModel
from pipelines.rl.reward_terms import load_reward_terms
from pipelines.rl.spec import RlSpec
from pipelines.rl.updater import PolicyUpdater
from pipelines.train.base_trainer import BaseTrainer
from pipelines.train.distributed_model import DistributedModel
from pipelines.train.rendering import select_render_gpu
from pipelines.train.snapshots import Snapshot
from prospect.errors import ProspectError

logger = logging.getLogger(__name__)


class RlTrainer(BaseTrainer):
    """Alternates between rollouts with the live weights of `model` and updates of them."""

    def __init__(
        self,
        spec: RlSpec,
        model: DistributedModel,
        builder: RolloutTreeBuilder,
        encoders: FrozenEncoders,
        collector: GroupCollector,
        updater: PolicyUpdater,
    ) -> None:
        super().__init__(model, builder)
        self._spec = spec
        self.encoders = encoders
        self._collector = collector
        self.updater = updater
        self._optimizer_step_counts: list[int] = []
        """The number of optimizer steps in each completed update. It is 0 in one that was skipped."""

    @classmethod
    def from_spec(cls, spec: RlSpec, device: torch.device) -> Self:
        stage = spec.stage
        config = spec.card.model
        assert spec.start
        checkpoint = Checkpoint.open(download_cached(spec.start))
        tokenizer = checkpoint.load_prompt_builder().tokenizer
        builder = RolloutTreeBuilder(config, tokenizer, stage.needs_all_prefixes, stage.latent_loss)
        load_module = functools.partial(
            RlModel.load, config=config, stage=stage, action_tokens=builder.actions
        )
        model = DistributedModel.from_spec(spec, device, load_module)
        reference = None
        if stage.kl_weight:
            reference = load_module(checkpoint).to(device).eval()
            reference.compile_for_device(device)
        encoders = FrozenEncoders.load(spec, model)
        padding_trace = encoders.build_blank_trace(spec.card.embodiment.camera)
        updater = PolicyUpdater(spec, model, builder, reference, padding_trace)
        collector = GroupCollector(spec, load_reward_terms(stage.rewards))
        return cls(spec, model, builder, encoders, collector, updater)

    def iterate_updates(self) -> Iterator[dict[str, float]]:
        spec = self._spec
        device = self.model.device
        start_simulator = functools.partial(
            CachingSimulator.start, spec.simulator, spec.card.embodiment, device.type == "cuda"
        )
        with ExitStack() as stack:
            with select_render_gpu(device):
                simulators = [stack.enter_context(start_simulator()) for _ in range(spec.stage.simulators)]
            while self.step < spec.steps:
                yield self._run_update(simulators)

    def count_optimizer_steps(self) -> int:
        return sum(self._optimizer_step_counts)

    def restore_snapshot(self, snapshot: Snapshot) -> None:
        history = read_history(self._spec.output_directory)  # It is stored before every snapshot.
        steps = range(1, snapshot.step + 1)
        if any(step not in history for step in steps):
            raise ProspectError(
                f"The curves in {self._spec.output_directory} lack some of the first {snapshot.step} steps, "
                "which resuming needs. Remove that directory to start the stage again."
            )
        self._optimizer_step_counts = [int(history[step]["optimizer_steps"]) for step in steps]
        super().restore_snapshot(snapshot)

    def _run_update(self, simulators: Sequence[Simulator]) -> dict[str, float]:
        start_time = time.monotonic()
        collection = self._collect_groups(simulators)
        if self.model.device.type == "cuda":
            gc.collect()  # A reference cycle could hold the replica's weights or the agent's KV cache.
        rollout_seconds = time.monotonic() - start_time
        metrics = collection.metrics | {"optimizer_steps": 0}
        if collection.turn_counts:
            groups = collection.local_groups.values()
            self.encoders.add_semantic_latents(trace for group in groups for trace in group.traces)
            metrics |= self.updater.update_policy(self.step, collection)
        self.step += 1
        self._optimizer_step_counts.append(int(metrics["optimizer_steps"]))
        if not collection.turn_counts:
            self._report_skipped_update(metrics)
        seconds = time.monotonic() - start_time
        return metrics | {
            "rollouts_per_second": metrics["rollouts"] / seconds,
            "rollout_time_share": rollout_seconds / seconds,
        }

    def _collect_groups(self, simulators: Sequence[Simulator]) -> Collection:
        with torch.no_grad(), select_render_gpu(self.model.device):
            policy = self.model.build_replica().policy
            # CUDA graphs would have to be recorded again for every replica.
            agent = Agent(policy, self.encoders.spatial, self.prompt_builder, EAGER_EXECUTOR)
            return self._collector.collect_groups(self.step, agent, simulators)

    def _report_skipped_update(self, metrics: dict[str, float]) -> None:
        """Log the reason, or raise `ProspectError` after `max_skipped_steps` such updates in a row."""
        limit = self._spec.stage.max_skipped_steps
        if metrics["rollouts"]:
            reason = f"the rewards within every group were equal, at a success rate of {metrics['sr']:.0%}"
            advice = "Add the `distance` reward, raise `temperature`, or change `checkpoint` or `episodes`."
        else:
            reason = "the simulator failed in every group"
            advice = "The workers' log has its errors."
        if self.step >= limit and not any(self._optimizer_step_counts[-limit:]):
            raise ProspectError(
                f"max_skipped_steps={limit} updates in a row had nothing to train on. "
                f"In step {self.step}, {reason}. {advice}"
            )
        if distributed.get_rank() == 0:
            logger.warning("Step %d changes no weights, because %s.", self.step, reason)
