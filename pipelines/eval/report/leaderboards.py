"""Submission files as VLN-CE writes them, and the settings that each challenge fixes."""

import json
from typing import Any

from navigation.geometry import remove_repeated_points, wrap_angle
from pipelines.eval.results import EpisodeResult, EvalResult
from prospect.actions import Action
from prospect.errors import InputError
from prospect.settings import flatten_mapping

EMBODIMENTS = {
    "r2r": {"step": 0.25, "turn": 15, "height": 1.5, "radius": 0.1, "camera.elevation": 1.25},
    "rxr": {
        "step": 0.25,
        "turn": 30,
        "height": 0.88,
        "radius": 0.18,
        "sliding": False,
        "camera.elevation": 0.88,
        "camera.width": 640,
        "camera.height": 480,
        "camera.hfov": 79,
    },
}
MAX_STEPS = 500
RXR_LANGUAGES = {"en-IN", "en-US", "hi-IN", "te-IN"}


def format_submission(result: EvalResult, challenge: str) -> str:
    """Return the submission file of `result` for `challenge`, which is `r2r` or `rxr`.

    Raises `InputError` if `result` is external or incomplete, or lacks the ids that RxR requires.
    """
    if not result.conditions:
        raise InputError(
            f"{result.name} is an external result without paths. Name an evaluation's directory."
        )
    if not result.complete:
        raise InputError(f"{result.label} cannot be submitted. Run its evaluation again to complete it.")
    if challenge == "r2r":
        return json.dumps({episode.id: _build_r2r_states(episode) for episode in result.episodes})
    if not all((episode.instruction_id or "").isdecimal() for episode in result.episodes):
        raise InputError(f"{result.name} has no RxR instruction ids. If it is of RxR, pass its --episodes.")
    paths = sorted(
        (int(episode.instruction_id or 0), remove_repeated_points(episode.poses[:, :3].tolist()))
        for episode in result.episodes
    )
    return "".join(json.dumps({"instruction_id": key, "path": path}) + "\n" for key, path in paths)


def _build_r2r_states(episode: EpisodeResult) -> list[dict[str, Any]]:
    stops = [False, *(episode.actions == Action.STOP).tolist()]
    return [
        {"position": position, "heading": wrap_angle(yaw), "stop": stop}
        for (*position, yaw), stop in zip(episode.poses.tolist(), stops, strict=True)
    ]


def find_violations(result: EvalResult, challenge: str) -> list[str]:
    """Return a message for each rule of `challenge` that `result` violates."""
    conditions = result.conditions
    embodiment = dict(flatten_mapping(conditions["embodiment"]))
    violations = [
        f"embodiment.{key} is {embodiment[key]}, not {value}"
        for key, value in EMBODIMENTS[challenge].items()
        if embodiment[key] != value
    ]
    for key, value in ("control", None), ("lighting", "day"):
        if conditions[key] != value:
            violations.append(f"{key} is {conditions[key]}")
    if not conditions["simulator"].startswith("habitat"):
        violations.append(f"the simulator is {conditions['simulator']}, not Habitat")
    if conditions["max_steps"] > MAX_STEPS:
        violations.append(f"max_steps is {conditions['max_steps']}, over {MAX_STEPS}")
    seen_count = result.count_overlap()["episodes_found"]
    if seen_count:
        violations.append(f"the checkpoint was trained on {seen_count:,} of the episodes")
    missing_languages = RXR_LANGUAGES - {episode.language for episode in result.episodes}
    if challenge == "rxr" and missing_languages:
        violations.append(f"it has no episodes in {', '.join(sorted(missing_languages))}")
    return violations
