"""DeepSpeed under Ray Train."""
