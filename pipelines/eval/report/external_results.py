"""Reads other projects' results, which may span several files: one per episode, or one per worker."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from infra.storage.files import list_files
from pipelines.eval.report.external_records import (
    EpisodeLine,
    MetricsRecord,
    SummaryLine,
    build_episode_result,
    detect_format,
    read_lines,
)
from pipelines.eval.results import EvalResult
from prospect.errors import InputError
from prospect.files import read_json, read_text_prefix

MAX_STEP_LENGTH = 0.5
"""Mean step length in metres above which a result's steps are waypoints, not actions."""
PROGRESS_FILE = "progress.json"
SUMMARY_FILE = "result.json"
"""InternNav's episodes, and their summary."""
EPISODE_SUBDIRECTORIES = "log", "measurements"
"""Where NaVid and NaVILA-Bench write a file for each episode."""
_EPISODE_FILE_PATTERN = re.compile(r"(?i)stats_(?!ep_|ckpt_)(?P<id>.+)\.json|(?P<index>[0-9]+)\.json")
_SHARD_PATTERNS = (
    re.compile(r"(?i)(?P<name>.+)_(?P<count>[0-9]+)-(?P<index>[0-9]+)\.json"),  # NaVILA
    re.compile(r"(?i)(?P<name>.+)_r(?P<index>[0-9]+)_w(?P<count>[0-9]+)\.json"),  # VLN-CE
)


class _Shard(NamedTuple):
    """The file of one worker."""

    result_name: str
    worker_index: int
    worker_count: int

    @staticmethod
    def from_path(path: Path) -> "_Shard | None":
        for pattern in _SHARD_PATTERNS:
            match = pattern.fullmatch(path.name)
            if match and int(match["index"]) < int(match["count"]):
                return _Shard(match["name"], int(match["index"]), int(match["count"]))
        return None


def find_external_results(directory: Path) -> dict[str, list[Path]]:
    """Group the result files in `directory` by the name of the result that they make up."""
    groups = defaultdict(list)
    for path in list_files(directory):
        if path.name.startswith(".") or path.suffix.lower() not in (".json", ".jsonl"):
            continue
        shard = _Shard.from_path(path)
        if shard:
            groups[f"{shard.result_name}_{shard.worker_count}"].append(path)
        elif _EPISODE_FILE_PATTERN.fullmatch(path.name):
            groups[directory.name].append(path)
        elif _lists_episodes(path):
            groups[path.name].append(path)
    # Every file of a group is read, so that an empty or truncated one is reported instead of skipped.
    results = {name: paths for name, paths in groups.items() if any(map(detect_format, paths))}
    for name in EPISODE_SUBDIRECTORIES:
        if not results and (directory / name).is_dir():
            results = find_external_results(directory / name)
    return results


def read_external_result(paths: Sequence[Path]) -> EvalResult:
    """Read one result from a file, or from a group of `find_external_results`."""
    first_path = paths[0]
    file_format = next(filter(None, map(detect_format, paths)), None)
    if file_format == "lines":
        return _read_line_files(paths)
    if file_format == "mapping":
        return _read_mappings(paths)
    if file_format == "record" and _EPISODE_FILE_PATTERN.fullmatch(first_path.name):
        return _read_episode_files(paths)
    raise _build_no_episodes_error(first_path)


def _lists_episodes(path: Path) -> bool:
    file_format = detect_format(path)
    return file_format == "mapping" or (file_format == "lines" and '"episode_id"' in read_text_prefix(path))


def _build_no_episodes_error(path: Path) -> InputError:
    return InputError(
        f"{path} has no results for single episodes. Name an evaluation's directory, or the per-episode "
        "results of StreamVLN, SimpleVLN, InternNav, NaVid, NaVILA or VLN-CE."
    )


def _read_episode_files(paths: Sequence[Path]) -> EvalResult:
    """Read NaVid's `stats_ID.json`, or NaVILA-Bench's `INDEX.json`, whose index is the episode id minus 1."""
    directory = paths[0].parent
    index_offset = int(directory.name == "measurements" or (directory / "0.json").is_file())
    records: dict[str, MetricsRecord] = {}
    for path in paths:
        record: MetricsRecord = read_json(path, MetricsRecord)
        if record.success not in (0, 1):
            raise InputError(f"{path} is not one episode: `success` is {record.success:g}, not 0 or 1.")
        match = _EPISODE_FILE_PATTERN.fullmatch(path.name)
        assert match
        default_id = match["id"] or int(match["index"]) + index_offset
        episode_id = default_id if record.episode_id is None else record.episode_id
        _add_record(records, str(episode_id), record, path)
    result = _build_result(directory, records)
    if len(paths) == 1 and _count_episode_files(directory) > 1:
        result.complete = False
        result.notes.append("It is one episode's file. Name its directory to read all of them.")
    elif paths[0].name.startswith("stats_") and records.keys() == set(map(str, range(1, len(records) + 1))):
        result.complete = True
        result.missing = 0
        result.notes.append(
            f"It counts as complete because its ids are 1 to {len(records):,}. --episodes checks that."
        )
    return result


def _count_episode_files(directory: Path) -> int:
    return sum(bool(_EPISODE_FILE_PATTERN.fullmatch(path.name)) for path in list_files(directory))


def _read_mappings(paths: Sequence[Path]) -> EvalResult:
    """Read VLN-CE's and NaVILA's objects by episode id."""
    records: dict[str, MetricsRecord] = {}
    for path in paths:
        for episode_id, record in read_json(path, dict[str, MetricsRecord]).items():
            _add_record(records, episode_id, record, path)
    result = _build_result(paths[0], records)
    shards = list(filter(None, map(_Shard.from_path, paths)))
    worker_count = shards[0].worker_count if shards else 1
    if worker_count > 1:
        result.complete = len(shards) == worker_count
        if result.complete:
            result.missing = 0
        else:
            result.notes.append(
                f"It has the files of {len(shards):,} of {worker_count:,} workers. "
                "Name a directory that holds all of them."
            )
    return result


def _add_record(
    records: dict[str, MetricsRecord], episode_id: str, record: MetricsRecord, path: Path
) -> None:
    if records.setdefault(episode_id, record) != record:
        raise InputError(
            f"{path} repeats episode {episode_id} of another file in {path.parent} with different values. "
            "Keep the files of each run in a separate directory."
        )


def _build_result(path: Path, records: Mapping[str, MetricsRecord]) -> EvalResult:
    episodes = [build_episode_result(episode_id, [record]) for episode_id, record in records.items()]
    result = EvalResult(str(path), episodes, complete=None, missing=None)
    measured = [record for record in records.values() if record.steps is not None]
    total_path_length = sum(record.path_length or 0 for record in measured)
    total_step_count = sum(record.steps or 0 for record in measured)
    if total_path_length > MAX_STEP_LENGTH * total_step_count:
        result.notes.append("Its steps are waypoints, not actions, so it has no horizons.")
        for episode in episodes:
            episode.steps = None
    return result


def _read_line_files(paths: Sequence[Path]) -> EvalResult:
    """Read StreamVLN's and SimpleVLN's episodes followed by a summary, or InternNav's two files."""
    path = paths[0]
    internnav_paths = [path.with_name(PROGRESS_FILE), path.with_name(SUMMARY_FILE)]
    if (
        path in internnav_paths
        and all(file.is_file() for file in internnav_paths)
        and not _lists_episodes(internnav_paths[1])
    ):
        paths = internnav_paths
    lines = [line for file in paths for line in read_lines(file)]
    episode_lines = [line for line in lines if isinstance(line, EpisodeLine)]
    if not episode_lines:
        raise _build_no_episodes_error(path)
    summary = lines[-1] if isinstance(lines[-1], SummaryLine) else None
    trial_count = (summary and summary.pass_k) or episode_lines[-1].trial_total
    result = _average_trials(path, episode_lines, trial_count)
    _set_completeness(result, summary)
    return result


def _average_trials(path: Path, lines: Sequence[EpisodeLine], trial_count: int) -> EvalResult:
    """Average each episode over its `trial_count` trials. Another `trial_total` marks another run."""
    current_lines = [line for line in lines if line.trial_total == trial_count]
    runs_by_episode: dict[str, dict[int, EpisodeLine]] = defaultdict(dict)
    for line in current_lines:
        runs = runs_by_episode[str(line.episode_id)]
        previous = next(iter(runs.values()), line)
        if (previous.scene_id, previous.episode_instruction) != (line.scene_id, line.episode_instruction):
            raise InputError(
                f"{path} uses the episode id {line.episode_id} for two scenes or instructions, as when "
                "the runs of two splits append to one file. Split the file."
            )
        runs[line.trial_id] = line
    episodes = [
        build_episode_result(episode_id, list(runs.values())) for episode_id, runs in runs_by_episode.items()
    ]
    result = EvalResult(str(path), episodes, complete=False, missing=None)
    run_counts = list(map(len, runs_by_episode.values()))
    result.missing_trial_count = sum(max(trial_count - run_count, 0) for run_count in run_counts)
    if max(run_counts, default=0) > 1:
        result.notes.append(f"Each episode's metrics are the mean of up to {max(run_counts):,} trials.")
    counts = {
        "Trials that are missing: {:,}.": result.missing_trial_count,
        "Lines that repeat an episode: {:,}. The last of each counts.": len(current_lines) - sum(run_counts),
        "Lines of a run with another `trial_total`: {:,}. They are left out.": len(lines)
        - len(current_lines),
    }
    result.notes += [template.format(count) for template, count in counts.items() if count]
    return result


def _set_completeness(result: EvalResult, summary: SummaryLine | None) -> None:
    if summary is None:
        result.notes.append("It does not end in a summary line, so its run did not finish.")
        return
    episode_count = len(result.episodes)
    expected_count = episode_count if summary.episode_count is None else summary.episode_count
    result.missing = max(expected_count - episode_count, 0)
    result.complete = not result.missing and not result.missing_trial_count
    if result.complete and expected_count < episode_count:
        result.complete = None
        result.missing = None
        result.notes.append(f"Its summary counts only {expected_count:,} episodes, so it is of another run.")
