"""The Python interface: run recipes, and load their results, trajectories, agents and episodes.

Importing it loads no torch, Ray, MLflow, pyarrow or Gymnasium. A path may be a string or a path object, and
a string may be an `s3://` URL. Invalid input raises `InputError`, and a failed job `ProspectError`.
"""

from pipelines.api.agents import load_agent
from pipelines.api.environments import make_env
from pipelines.api.recipes import RunSummary, run_recipe
from pipelines.api.results import load_results
from pipelines.api.trajectories import Trajectory, load_trajectories
from prospect.errors import InputError, ProspectError

__all__ = [
    "InputError",
    "ProspectError",
    "RunSummary",
    "Trajectory",
    "load_agent",
    "load_results",
    "load_trajectories",
    "make_env",
    "run_recipe",
]
