"""Run or resume a recipe, or a sweep, as a job on a Ray cluster"""

from argparse import ArgumentParser, Namespace
from typing import Any

from infra.storage.paths import resolve_path
from pipelines.cli import recipe_arguments
from pipelines.config.rounds import expand_rounds
from pipelines.core.installation import require_training
from pipelines.orchestration.job_environment import build_job_environment
from pipelines.sweep.grid import expand_grid
from prospect.errors import InputError


def add_arguments(parser: ArgumentParser) -> None:
    recipe_arguments.add_recipe_arguments(parser)
    recipe_arguments.add_sweep_arguments(parser, required=False)
    parser.add_argument(
        "--address",
        required=True,
        metavar="URL",
        help="the URL of Ray's dashboard, such as http://127.0.0.1:8265",
    )
    parser.add_argument(
        "--env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="an environment variable for the job; never a secret",
    )
    parser.add_argument(
        "--public-env",
        action="append",
        default=[],
        metavar="NAME=VALUE",
        help="a variable that --env refuses, and that every user of the cluster may read",
    )
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--detach", action="store_true", help="return once the job is accepted")
    mode.add_argument(
        "--stop", action="store_true", help="stop the job that is running in ROOT, after a snapshot"
    )


def run(arguments: Namespace) -> dict[str, Any]:
    require_training("ray")
    from pipelines.orchestration.submission import Submission

    if arguments.seeds != 1 and not arguments.over:
        raise InputError("--seeds applies to a sweep. Pass --over too, or set `seed` for a single run.")
    environment = {} if arguments.stop else build_job_environment(arguments.env, arguments.public_env)
    submission = Submission.from_address(arguments.address, resolve_path(arguments.out))
    if arguments.stop:
        return {"job": submission.stop_job()}
    options = [
        f"--{name}={getattr(arguments, name)}" for name in ("only", "stale") if getattr(arguments, name)
    ]
    options += [f"--remake={name}" for name in arguments.remake]
    recipe = recipe_arguments.read_recipe(arguments)
    command = "sweep" if arguments.over else "run"
    if arguments.over:
        expand_grid(recipe, arguments.over, arguments.seeds)  # Rejects an invalid grid before submission.
        options += [f"--seeds={arguments.seeds}", "--over", *arguments.over]
    else:
        expand_rounds(recipe)  # Rejects invalid rounds before submission.
    job_id = submission.start_job(command, recipe, options, environment)
    if arguments.detach:
        return {"job": job_id}
    return {"job": job_id} | submission.follow_job(job_id)
