"""Parallel evaluation."""
