"""The one rollout loop. Demonstrations, DAgger and evaluation differ in the actor and the stored data."""
