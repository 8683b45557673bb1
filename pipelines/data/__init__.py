"""Stored frames, scenes and session recordings."""
