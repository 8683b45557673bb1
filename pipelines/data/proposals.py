"""Compares a chunk that the policy proposed in DAgger with the expert's label for the same turn."""

from collections.abc import Sequence

from prospect.actions import Action


def is_premature_stop(proposal: Sequence[int], label: Sequence[int]) -> bool:
    """Return whether the chunk `proposal` ends in STOP, and the chunk `label` stops later or not at all."""
    return Action.STOP in proposal and Action.STOP not in label[: len(proposal)]
