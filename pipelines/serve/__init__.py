"""The HTTP server for robots. It imports no Ray, DeepSpeed, MLflow or simulator."""
