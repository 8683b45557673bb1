"""What every stage builds on: jobs, the run context, outputs and sharding."""
