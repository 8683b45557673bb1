"""Uploads a checkpoint, with a model card that lists the licences of what it contains."""
