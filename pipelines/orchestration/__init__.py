"""Planning, running and submitting a recipe."""
