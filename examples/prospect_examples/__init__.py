"""Example plugins. This module imports nothing, so loading the policy does not import torch."""
