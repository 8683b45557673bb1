"""An episode file is read once, and its episodes are not kept in memory."""

import json
import tracemalloc
from unittest import mock

import pytest

from pipelines.config.loader import load_recipe
from pipelines.core import episode_datasets
from pipelines.core.context import RunContext
from pipelines.eval.report.comparison import have_different_values
from pipelines.rollout.worker import shuffle_tasks
from tests.support import DATA, load_json

RECORDS = load_json(DATA / "habitat/episodes.json.gz")["episodes"]


def load_dataset(file, **fields):
    data = {"custom": {"episodes": str(file), "scenes": ".", **fields}}
    context = RunContext(load_recipe("smoke", [f"data={json.dumps(data)}"]), file.parent)
    return episode_datasets.EpisodeDataset.from_name(context, "custom", scenes=False)


def test_episode_dataset_unchanged_file_is_parsed_once(tmp_path):
    file = tmp_path / "custom.json"
    file.write_text(json.dumps({"episodes": RECORDS}))
    with mock.patch.object(
        episode_datasets, "stream_episodes", wraps=episode_datasets.stream_episodes
    ) as parse:
        assert list(load_dataset(file).tasks) == list(load_dataset(file).tasks)
    assert parse.call_count == 1
    file.write_text(json.dumps({"episodes": RECORDS[:1]}))
    assert len(load_dataset(file).tasks) == 1 < len(RECORDS)


@pytest.mark.integration
def test_episode_dataset_shuffled_tasks_use_few_bytes_per_episode(tmp_path):
    def measure_memory(count):
        records = [
            RECORDS[0] | {"episode_id": index, "scene_id": f"{index % 20}.glb"} for index in range(count)
        ]
        file = tmp_path / f"{count}.json"
        file.write_text(json.dumps({"episodes": records}))
        tracemalloc.start()
        try:
            order = shuffle_tasks(load_dataset(file).tasks, 0)
            return *tracemalloc.get_traced_memory(), len(order)
        finally:
            tracemalloc.stop()

    measure_memory(10)  # Exclude one-time allocations.
    retained_bytes, peak_bytes, episode_count = (
        large - small for small, large in zip(measure_memory(1000), measure_memory(6000), strict=True)
    )
    assert episode_count == 5000
    assert retained_bytes < 50 * episode_count
    assert peak_bytes < 200 * episode_count  # An `Episode` takes over 1,000.


def test_episode_dataset_strip_instructions_changes_text_and_checksum(tmp_path):
    record = RECORDS[0] | {"instruction": {"instruction_text": "Go left. "}}
    file = tmp_path / "custom.json"
    file.write_text(json.dumps({"episodes": [record]}))
    stripped = load_dataset(file)
    verbatim = load_dataset(file, strip_instructions=False)
    assert stripped.tasks[0].episode.instruction == "Go left."
    assert verbatim.tasks[0].episode.instruction == "Go left. "
    assert stripped.compute_checksum() != verbatim.compute_checksum()
    assert not have_different_values(
        stripped.tasks[0].episode.instruction, verbatim.tasks[0].episode.instruction
    )
