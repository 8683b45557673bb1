"""Recipes: their settings, loader and variants."""
