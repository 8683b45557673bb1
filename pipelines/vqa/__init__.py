"""Question answering, for co-training."""
