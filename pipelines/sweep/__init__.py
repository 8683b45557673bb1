"""Variants of a recipe, run concurrently and compared."""
