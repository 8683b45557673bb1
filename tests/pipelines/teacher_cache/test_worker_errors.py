"""`TeacherCacheWorker` reads and writes on background threads, whose errors must reach its caller."""

import pyarrow as pa
import pytest

from infra.storage.tables import write_table
from pipelines.data.frame_datasets import store_rows
from pipelines.teacher_cache.latents import TeacherCacheWorker
from prospect.errors import InputError, ProspectError
from prospect.images import encode_image
from tests.model.tiny import build_config, generate_frames


@pytest.fixture
def keys(tmp_path):
    clips = [
        ({"usable": True}, [encode_image(frame, "png") for frame in generate_frames(3, seed)])
        for seed in range(2)
    ]
    table = store_rows(tmp_path, pa.schema({"usable": pa.bool_(), "frames": pa.string()}), clips)
    write_table(tmp_path / "trajectories.parquet", table)
    return table["frames"].to_pylist()


def test_worker_with_unreadable_frames_writes_no_shard(tmp_path, keys):
    worker = TeacherCacheWorker.load(build_config(), [tmp_path], tmp_path / "cache", "cpu")
    with pytest.raises(InputError, match="A file is gone"):
        worker([*keys, "missing"])
    assert not list((tmp_path / "cache").glob("*"))


def test_worker_with_unwritable_cache_raises(tmp_path, keys):
    cache_directory = tmp_path / "trajectories.parquet" / "cache"
    with pytest.raises(ProspectError, match=r"trajectories\.parquet"):
        TeacherCacheWorker.load(build_config(), [tmp_path], cache_directory, "cpu")(keys)
