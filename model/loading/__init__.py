"""Checkpoints, pretrained weights and initialization."""
