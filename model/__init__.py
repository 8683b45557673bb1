"""The network of the paper's section III, its streaming agent and its checkpoints."""
