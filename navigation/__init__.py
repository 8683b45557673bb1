"""The task: episodes, simulators, the expert, metrics and generated houses."""
