"""Importing this module imports the trainer, with DeepSpeed on the CPU even if there is a GPU."""

import importlib
import os

os.dup2(2, 1)  # DeepSpeed prints to standard output, which is reserved for a benchmark's result.
os.environ.update(DS_ACCELERATOR="cpu", CUDA_VISIBLE_DEVICES="")
importlib.import_module("pipelines.train.trainer")
