"""The overlap between an evaluation's episodes and its checkpoint's training data."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from pydantic import BaseModel

from pipelines.data.training_data import EpisodeKey, TrainingData

UNRECORDED_RESULT_GAP = "the result does not record it"
UNIDENTIFIED_GAP = "the scenes of some training trajectories could not be identified"

OverlapCounts = dict[str, Any]
"""The `training_overlap` of a metrics object. See `Overlap.count_overlap`."""


class Overlap(BaseModel):
    """Whether each episode and each scene was in the training data. One that is absent is undetermined."""

    episodes: dict[str, bool] = {}
    """Whether each episode was in the training data, by episode id."""
    scenes: dict[str, bool] = {}
    """Whether each scene was in the training data, by scene name."""
    gaps: list[str] = [UNRECORDED_RESULT_GAP]
    """Why an episode or a scene may be undetermined."""
    has_training_record: bool = False
    """Whether any training episode was available for comparison."""
    selection: list[str] = []
    """The ids of the episodes on which the checkpoint, or an ancestor, was chosen as `best`."""

    def count_overlap(self, episodes: Sequence[tuple[str, str | None]]) -> OverlapCounts:
        """Count the overlap of `episodes`, each an id and a scene name.

        `episodes` and `scenes` are exact, or None if any is undetermined. `episodes_found` and `scenes_found`
        are lower bounds, or None if there was nothing to compare with. `gaps` explains each None.
        """
        scene_names = {scene or "" for _, scene in episodes}
        flags_by_unit = {
            "episodes": [self.episodes.get(episode_id) for episode_id, _ in episodes],
            "scenes": [self.scenes.get(name) for name in scene_names],
        }
        counts: OverlapCounts = {}
        for unit, flags in flags_by_unit.items():
            is_exact = None not in flags and bool(flags or not self.gaps)
            counts[unit] = flags.count(True) if is_exact else None
            counts[f"{unit}_found"] = flags.count(True) if is_exact or self.has_training_record else None
        return counts | {"gaps": self.gaps if None in counts.values() else []}


def compute_overlap(training_data: TrainingData, episodes: Sequence[tuple[str, str, EpisodeKey]]) -> Overlap:
    """Compare `episodes`, each an id, a scene name and a key, with `training_data`."""
    by_instruction = defaultdict(list)
    for training_key in training_data.iterate_episodes():
        by_instruction[training_key.instruction_digest].append(training_key)
    is_complete = not training_data.gaps
    episode_flags: dict[str, bool | None] = {}
    scene_flags: dict[str, bool | None] = {}
    for episode_id, scene_name, key in episodes:
        candidates = by_instruction.get(key.instruction_digest, [])
        episode_flags[episode_id] = _combine_matches(map(key.is_same, candidates), is_complete)
        if scene_name not in scene_flags:
            matches = (key.scene.is_same(scene) for scene, _ in training_data.scenes)
            scene_flags[scene_name] = _combine_matches(matches, is_complete)
        if episode_flags[episode_id]:
            scene_flags[scene_name] = True
    has_undetermined = None in episode_flags.values() or None in scene_flags.values()
    selection = training_data.selection
    selection_flags = compute_overlap(selection, episodes).episodes if selection else {}
    return Overlap(
        episodes=_drop_undetermined(episode_flags),
        scenes=_drop_undetermined(scene_flags),
        gaps=training_data.gaps or ([UNIDENTIFIED_GAP] if has_undetermined else []),
        has_training_record=bool(training_data.scenes),
        selection=[episode_id for episode_id, flag in selection_flags.items() if flag],
    )


def merge_overlaps(overlaps: Sequence[OverlapCounts]) -> OverlapCounts:
    """Combine the counts of one variant's seeds: the maximum of each, which is exact only if all are."""
    merged: OverlapCounts = {}
    for unit in "episodes", "scenes":
        exact_counts = [overlap[unit] for overlap in overlaps]
        lower_bounds = [overlap[f"{unit}_found"] for overlap in overlaps]
        merged[unit] = None if None in exact_counts else max(exact_counts)
        merged[f"{unit}_found"] = max((bound for bound in lower_bounds if bound is not None), default=None)
    return merged | {"gaps": sorted({gap for overlap in overlaps for gap in overlap["gaps"]})}


def format_overlap_count(overlap: OverlapCounts, unit: str) -> str:
    """Format the count of `unit`, which is `episodes` or `scenes`."""
    if overlap[unit] is not None:
        return f"{overlap[unit]:,}"
    lower_bound = overlap[f"{unit}_found"]
    return "unknown" if lower_bound is None else f"unknown ({lower_bound:,} found)"


def format_overlap(overlap: OverlapCounts | None) -> str:
    """Format both counts for a line of the terminal. Releases up to 0.4.0 stored none."""
    if overlap is None or overlap["episodes_found"] is overlap["scenes_found"] is None:
        return "training overlap: unknown"
    episodes = format_overlap_count(overlap, "episodes")
    scenes = format_overlap_count(overlap, "scenes")
    return f"training overlap: episodes {episodes}, scenes {scenes}"


def _combine_matches(matches: Iterable[bool | None], is_complete: bool) -> bool | None:
    outcomes = set(matches)
    if True in outcomes:
        return True
    return False if is_complete and None not in outcomes else None


def _drop_undetermined(flags: Mapping[str, bool | None]) -> dict[str, bool]:
    return {name: flag for name, flag in flags.items() if flag is not None}
