"""`prospect inspect`: describes a file or an output without importing torch or Ray."""

import math
import re
import statistics
from collections import Counter
from pathlib import Path
from typing import Any

from infra.storage.paths import resolve_path
from model.card import CARD_FILE, Card
from navigation.episodes import read_episodes, reject_discrete_episodes, stream_ground_truth
from navigation.geometry import compute_path_length
from pipelines.core.output_listing import describe_outputs
from pipelines.core.outputs import MANIFEST_FILE, Output, drop_superseded, locate_output
from pipelines.dagger.annotation_files import find_annotation_files, is_annotation_file
from pipelines.dagger.summary import summarize_annotation_file, summarize_directory
from pipelines.eval.report.sources import holds_results, read_results
from pipelines.eval.storage import INDEX_FILE
from pipelines.vqa.annotations import Conversation, Document, read_questions
from prospect.errors import InputError
from prospect.files import is_json_lines, read_text_prefix


def inspect_path(text: str) -> dict[str, Any]:
    """Return the `kind` and the statistics of the file or directory at the path or URL `text`."""
    stage_outputs = _list_stage_outputs(resolve_path(text))
    if len(drop_superseded(stage_outputs)) > 1:
        return {"kind": "stage", "outputs": describe_outputs(stage_outputs)}
    path = locate_output(text)
    is_trajectory_directory = path.is_dir() and find_annotation_files(path)  # It may hold a result.json too.
    if not is_trajectory_directory and holds_results(path):
        return _describe_results(path)
    if not path.is_dir():
        return _describe_file(path)
    output = Output.find_finished(path)
    description = {"kind": output.manifest.product, **output.manifest.result} if output else {}
    if (path / CARD_FILE).exists():
        return description | {
            "kind": "checkpoint",
            **Card.read(path, load_plugins=False).model_dump(mode="json"),
        }
    if output:
        return description | {"made_from": output.manifest.made_from}
    if summary := summarize_directory(path):
        return summary
    if shards := sorted(path.glob("*.jsonl")):
        return _describe_questions(shards)
    raise InputError(
        f"{path} is not an output, a checkpoint, results, a trajectory directory "
        "or a directory of MMC4 shards."
    )


def _list_stage_outputs(directory: Path) -> list[Path]:
    return sorted(path.parent for path in directory.glob(f"*/{MANIFEST_FILE}"))


def _describe_results(path: Path) -> dict[str, Any]:
    """Describe whatever `prospect report` reads, with the same reader."""
    entries = {
        result.name: {
            **result.compute_metrics(),
            "complete": result.complete,
            "out_of_date": result.is_out_of_date,
        }
        for result in read_results([str(path)])
    }
    output = Output.find_finished(path) if path.is_dir() else None
    is_single = len(entries) == 1 and not (path.is_dir() and (path / INDEX_FILE).is_file())
    description = next(iter(entries.values())) if is_single else entries
    provenance = {"made_from": output.manifest.made_from} if output else {}
    return {"kind": "results"} | description | provenance


def _describe_file(path: Path) -> dict[str, Any]:
    if is_annotation_file(path):
        return summarize_annotation_file(path)
    reject_discrete_episodes(path)
    content = read_text_prefix(path)
    if is_json_lines(path) or content.startswith("["):
        return _describe_questions([path])
    if re.match(r'{\s*"[^"]*"\s*:\s*{\s*"(locations|actions|forward_steps)"', content):
        actions = [len(truth["actions"]) for _, truth in stream_ground_truth(path)]
        return {"kind": "ground truth", "episodes": len(actions), "mean_actions": _compute_mean(actions)}
    return _describe_episodes(path)


def _describe_episodes(path: Path) -> dict[str, Any]:
    episodes = read_episodes(path)
    episodes_with_paths = [episode for episode in episodes if episode.goals and episode.reference_path]
    complete_path_count = sum(
        math.dist(episode.reference_path[-1], episode.goals[0]) < 0.5 for episode in episodes_with_paths
    )
    return {
        "kind": "episodes",
        "episodes": len(episodes),
        "scenes": len({episode.scene for episode in episodes}),
        "languages": dict(sorted(Counter(episode.language for episode in episodes).items())),
        "with_goals": sum(bool(episode.goals) for episode in episodes),
        "mean_words": _compute_mean([len(episode.instruction.split()) for episode in episodes]),
        "mean_reference_path": _compute_mean(
            [compute_path_length(episode.reference_path) for episode in episodes_with_paths]
        ),
        "paths_lack_their_ends": 2 * complete_path_count < len(episodes_with_paths),  # As in R2R v1.
    }


def _describe_questions(files: list[Path]) -> dict[str, Any]:
    rows = [row for file in files for row in read_questions(file)]
    if documents := [row for row in rows if isinstance(row, Document)]:
        return {
            "kind": "documents",
            "documents": len(documents),
            "images": sum(len(document.images) for document in documents),
        }
    conversations = [row for row in rows if isinstance(row, Conversation)]
    pairs = [pair for conversation in conversations for pair in conversation.pairs]
    return {
        "kind": "questions",
        "questions": len(pairs),
        "answered": sum(answer is not None for _, answer in pairs),
        "conversations": len(conversations),
        "scenes": len({conversation.media_paths for conversation in conversations}),
        "mean_words": _compute_mean([len(question.split()) for question, _ in pairs]),
    }


def _compute_mean(values: list[int] | list[float]) -> float | None:
    return round(statistics.fmean(values), 2) if values else None
