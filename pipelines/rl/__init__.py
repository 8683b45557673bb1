"""Reinforcement learning: each training rank rolls out with its live weights, and then updates them."""
