"""The frozen teachers' latents, in Parquet."""
