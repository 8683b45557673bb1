"""Token sequences: prompts, action chunks and tree attention."""
