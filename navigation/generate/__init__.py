"""Seeded houses, and episodes in them or in any other scene."""
