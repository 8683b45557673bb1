"""Preflight checks that a simulator supports a scene and its episodes."""
