"""Training metrics, accumulated over the ranks and over the steps since the last report."""

import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch
from torch import Tensor, distributed

from model.batch import Batch
from model.modules.training_model import Losses
from pipelines.train.metric_names import LATENT_SUBSCRIPTS, list_loss_metrics
from prospect.actions import Action

T = TypeVar("T")


class LossAccumulator:
    """Accumulates losses, the latent predictors' errors and per-action recall.

    `loss_terms` names the terms of `Losses.terms`, and `action_tokens` has the token id of each `Action`.
    """

    def __init__(self, loss_terms: Collection[str], action_tokens: list[int], device: torch.device) -> None:
        self._loss_names = list_loss_metrics(loss_terms)
        self._predictor_names = [name for name in LATENT_SUBSCRIPTS if name in loss_terms]
        self._action_tokens = torch.tensor(action_tokens, device=device)
        # One vector holds the losses, the correct predictions by action, the labels by action, and the
        # three sums of each predictor's `Losses.latent_errors`.
        self._section_sizes = [len(self._loss_names), len(Action), len(Action)]
        self._section_sizes += [3] * len(self._predictor_names)
        self._step_sums = torch.zeros(sum(self._section_sizes), device=device)
        self._interval_sums = torch.zeros(len(self._step_sums))
        self._interval_weight = 0

    def add_batch(self, batch: Batch, losses: Losses) -> None:
        """Add one micro-batch to the current step, unless it is padding."""
        if not batch.per_label:
            return
        # `is_label` and `is_correct` are [labels, actions].
        is_label = (batch.targets[:, None] == self._action_tokens) & batch.is_action[:, None]
        predicted_actions = losses.logits.detach()[:, self._action_tokens].argmax(1)
        is_correct = is_label & (self._action_tokens[predicted_actions] == batch.targets)[:, None]
        loss_values = torch.stack([losses.total, *losses.terms.values()]).detach()
        latent_errors = [losses.latent_errors[name] for name in self._predictor_names]
        self._step_sums += torch.cat([loss_values, is_correct.sum(0), is_label.sum(0), *latent_errors])

    def end_step(self, weight: int = 1) -> float:
        """Reduce the global batch, and return its loss. All ranks must call this.

        `weight` is the weight of its losses in their mean over the interval.
        """
        distributed.all_reduce(self._step_sums)
        step_sums = self._step_sums.cpu().clone()
        self._step_sums.zero_()
        loss = float(step_sums[0])
        step_sums[: len(self._loss_names)] *= weight
        self._interval_sums += step_sums
        self._interval_weight += weight
        return loss

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics of the steps since the previous call."""
        sections = self._interval_sums.split(self._section_sizes)
        loss_sums, correct_counts, label_counts, *latent_errors = (section.tolist() for section in sections)
        metrics = {}
        for name, loss_sum in zip(self._loss_names, loss_sums, strict=True):
            metrics[name] = loss_sum / self._interval_weight
        for name, sums in zip(self._predictor_names, latent_errors, strict=True):
            prediction_error, copy_error, weight = sums
            if weight:
                metrics[f"prediction_error_{LATENT_SUBSCRIPTS[name]}"] = prediction_error / weight
                metrics[f"copy_error_{LATENT_SUBSCRIPTS[name]}"] = copy_error / weight
        for action in Action:
            if label_counts[action]:
                metrics[f"recall_{action.name.lower()}"] = correct_counts[action] / label_counts[action]
        self._interval_sums.zero_()
        self._interval_weight = 0
        return metrics


class UpdateAccumulator:
    """Accumulates the gradient norms and the throughput of updates."""

    def __init__(self, windows_per_step: int) -> None:
        self._windows_per_step = windows_per_step
        self.reset_interval()

    def time_input(self, steps: Iterable[T]) -> Iterator[T]:
        """Yield the items of `steps`, and record how long this rank waits for them."""
        start_time = time.monotonic()
        for step in steps:
            self._input_wait_seconds += time.monotonic() - start_time
            yield step
            start_time = time.monotonic()

    @contextmanager
    def pause_clock(self) -> Iterator[None]:
        """Exclude the time spent in the block from the throughput."""
        start_time = time.monotonic()
        yield
        self._interval_start_time += time.monotonic() - start_time

    def add_update(self, flops: float, gradient_norm: Tensor) -> None:
        """Add an update that cost `flops` on all ranks together. `gradient_norm` is a scalar."""
        self._flops += flops
        self._gradient_norms.append(gradient_norm)

    def pop_metrics(self) -> dict[str, float]:
        """Return the metrics of the updates since the previous call. `tflop_per_second` is per rank."""
        gradient_norms = torch.stack(self._gradient_norms).cpu()
        seconds = time.monotonic() - self._interval_start_time
        metrics = {
            "gradient_norm": float(gradient_norms.mean()),
            "gradient_norm_max": float(gradient_norms.max()),
            "windows_per_second": len(gradient_norms) * self._windows_per_step / seconds,
            "tflop_per_second": self._flops / seconds / 1e12 / distributed.get_world_size(),
            "data_wait_share": self._input_wait_seconds / seconds,
        }
        self.reset_interval()
        return metrics

    def reset_interval(self) -> None:
        """Discard the accumulated values, and restart the clock."""
        self._interval_start_time = time.monotonic()
        self._input_wait_seconds = 0.0
        self._flops = 0.0
        self._gradient_norms: list[Tensor] = []
