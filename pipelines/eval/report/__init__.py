"""Reading, comparing and presenting evaluation results."""
