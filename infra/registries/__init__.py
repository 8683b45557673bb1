"""Services that store versioned model files: the Hugging Face hub and MLflow's model registry."""
