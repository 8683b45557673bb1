"""Validates episodes and creates their Gymnasium environment."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from prospect.errors import InputError

if TYPE_CHECKING:
    from pipelines.api.navigation_env import NavigationEnv
    from prospect.embodiment import Embodiment


def make_env(
    episodes: str | Path,
    *,
    scenes: str | Path | None = None,
    gt: str | Path | None = None,
    languages: Sequence[str] = (),
    embodiment: "Embodiment | None" = None,
    checkpoint: str | Path | None = None,
    simulator: Literal["auto", "builtin", "habitat"] = "auto",
    python: str | Path | None = None,
    device: Literal["auto", "cpu"] = "auto",
    max_steps: int = 500,
    success_distance: float = 3.0,
    collisions_fail: bool = False,
    lighting: Literal["day", "dusk", "night"] = "day",
    render_mode: Literal["rgb_array"] | None = None,
) -> "NavigationEnv":
    """Start a simulator, and return a Gymnasium environment of `episodes`. Close it to end the simulator.

    Args:
        episodes: A VLN-CE episode file, or the output of a `generate` stage.
        scenes: The directory that an episode file's scene ids are relative to.
        gt: An episode file's ground truth for nDTW, if it is not beside the file.
        languages: The instruction languages to keep from an episode file. Empty keeps all.
        embodiment: The robot. The default is the paper's.
        checkpoint: A checkpoint to take the robot from, instead of `embodiment`.
        simulator: The backend. `auto` selects Habitat if it is installed or `python` is set.
        python: The interpreter that has habitat-sim, if it is not this one.
        device: `cpu` forces software rendering.
        max_steps: The number of actions after which an episode is truncated.
        success_distance: The distance to the goal, in metres, within which stopping is a success.
        collisions_fail: Whether an episode with any collision is a failure.
        lighting: `dusk` and `night` darken the frames and add noise.
        render_mode: `rgb_array` makes `render` return the current frame.
    """
    arguments = dict(locals())
    from pipelines.core.installation import RENDERING_MODULES, require_training

    require_training("gymnasium", *RENDERING_MODULES)
    from gymnasium.envs.registration import EnvSpec

    from pipelines.api.navigation_env import NavigationEnv
    from pipelines.config.loader import validate_recipe

    if render_mode not in (None, *NavigationEnv.metadata["render_modes"]):
        raise InputError(f"`render_mode` must be 'rgb_array' or None, not {render_mode!r}.")
    episodes_name, data = _describe_episodes(str(episodes), scenes, gt, languages)
    stage = {
        "kind": "eval",
        "checkpoint": "unused",  # The caller chooses the actions.
        "episodes": episodes_name,
        "max_steps": max_steps,
        "success_distance": success_distance,
        "collisions_fail": collisions_fail,
        "lighting": lighting,
    }
    fields = {
        "embodiment": _resolve_embodiment(embodiment, checkpoint),
        "simulator": {"backend": simulator, "python": python and str(python), "device": device},
        "data": data,
        "stages": {"environment": stage},
    }
    environment = NavigationEnv.from_recipe(validate_recipe(fields, "of `make_env`"), render_mode)
    environment.spec = EnvSpec("Prospect-v0", "pipelines.api:make_env", kwargs=arguments)
    return environment


def _describe_episodes(
    episodes: str, scenes: str | Path | None, gt: str | Path | None, languages: Sequence[str]
) -> tuple[str, dict[str, Any]]:
    """Return the `episodes` setting of a stage, and the recipe's `data`."""
    from infra.storage.paths import resolve_path

    if scenes:
        files = {"episodes": episodes, "scenes": str(scenes), "gt": gt and str(gt), "languages": languages}
        return "episodes", {"episodes": files}
    if resolve_path(episodes).is_file():
        raise InputError("An episode file needs `scenes`, the directory that its scene ids are relative to.")
    if gt or languages:
        raise InputError("`gt` and `languages` apply to an episode file. Name the file, and pass `scenes`.")
    return str(resolve_path(episodes)), {}


def _resolve_embodiment(embodiment: "Embodiment | None", checkpoint: str | Path | None) -> "Embodiment":
    from model.card import Card
    from pipelines.core.checkpoints import locate_checkpoint
    from prospect.embodiment import Embodiment

    if embodiment and checkpoint:
        raise InputError("Pass `embodiment` or `checkpoint`, not both.")
    if checkpoint:
        return Card.read(locate_checkpoint(str(checkpoint)), load_plugins=False).embodiment
    return embodiment or Embodiment()
