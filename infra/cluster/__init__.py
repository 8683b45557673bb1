"""Ray: connecting, resources, job submission and the parallel map."""
