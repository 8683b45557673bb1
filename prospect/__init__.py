"""Definitions that all packages share, and the robot's client. This package needs no torch."""

__version__ = "0.6.0"
