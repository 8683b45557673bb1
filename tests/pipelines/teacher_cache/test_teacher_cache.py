"""The cached latents are those that the agent computes, and only missing ones are computed."""

import pyarrow as pa
import pytest
import torch
from torch.testing import assert_close

from infra.storage.sequences import SequenceStore
from infra.storage.tables import write_table
from model.config import LATENTS_VERSION
from model.loading.initialization import init_teachers
from pipelines.dagger.trajectories import SCHEMA, TABLE_FILE
from pipelines.data.frame_datasets import FRAMES_DIRECTORY
from pipelines.data.frames import compute_sequence_key
from pipelines.teacher_cache.job import find_missing_latents
from pipelines.teacher_cache.latents import LatentStore, TeacherCacheWorker
from prospect.images import encode_image
from tests.model.tiny import TinyModel, build_config, generate_frames

FRAMES = generate_frames(6)
ROUTES = [FRAMES[[0, 1, 2, 5]], FRAMES[[3, 5]], FRAMES[[0, 1, 4]]]
"""The first two end at the same frame."""


@pytest.fixture
def keys(tmp_path):
    images = [[encode_image(frame, "png") for frame in route] for route in ROUTES]
    keys = [compute_sequence_key(route) for route in images]
    SequenceStore(tmp_path / FRAMES_DIRECTORY).add_sequences(
        ["image"], zip(keys, ({"image": route_images} for route_images in images), strict=True)
    )
    rows = [
        {"usable": True, "turns": len(route_images) - 1, "frames": key}
        for key, route_images in zip(keys, images, strict=True)
    ]
    write_table(tmp_path / TABLE_FILE, pa.Table.from_pylist(rows, SCHEMA))
    return keys


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 0.05)])
def test_cached_latents_equal_agent_latents(tmp_path, keys, precision, tolerance):
    tiny = TinyModel(precision=precision)
    assert TeacherCacheWorker.load(tiny.config, [tmp_path], tmp_path / "cache", "cpu")(keys) == 9
    latents = LatentStore(tiny.config, tmp_path / "cache")
    agent = tiny.build_agent()
    live_latents = []
    agent.spatial.register_forward_hook(lambda _, __, output: live_latents.append(output[0]))
    for key, route in zip(keys, ROUTES, strict=True):
        live_latents.clear()
        stream = agent.start("go")
        for frame in route:
            agent.step([stream], frame[None])
        assert_close(
            latents.read(key, "spatial", range(len(route))),
            [*torch.cat(live_latents)],
            atol=tolerance,
            rtol=0,
        )

    # One frame, reached by two routes: SigLIP's latents are equal, and CUT3R's depend on earlier frames.
    assert_close(
        latents.read(keys[0], "semantic", [3]), latents.read(keys[1], "semantic", [1]), atol=tolerance, rtol=0
    )
    assert not torch.allclose(
        *latents.read(keys[0], "spatial", [3]), *latents.read(keys[1], "spatial", [1]), atol=1e-3
    )


def test_find_missing_latents_lists_only_uncached_sequences(tmp_path, keys):
    cache = tmp_path / "cache"
    TeacherCacheWorker.load(build_config(), [tmp_path], cache, "cpu")(keys[:2])
    assert find_missing_latents([tmp_path], cache) == {keys[2]: 3}
    next(cache.glob("*.parquet")).unlink()
    assert list(find_missing_latents([tmp_path], cache)) == keys


def test_teacher_identity_changes_only_with_settings_that_affect_latents():
    assert (
        build_config().get_teacher_identity()
        == build_config(window=3, fusion={"form": "literal"}).get_teacher_identity()
    )
    for other_config in (
        build_config(seed=1),
        build_config(grid=3),
        build_config(spatial={"restart_every": 2}),
    ):
        assert other_config.get_teacher_identity() != build_config().get_teacher_identity()


def test_latents_match_values_of_algorithm_version():
    """If this fails after a deliberate change, increment `LATENTS_VERSION` and update the values."""
    ((semantic, spatial),) = init_teachers(build_config()).encode_sequences([torch.from_numpy(ROUTES[0])])
    actual_values = [*semantic[-1, -1, :3].tolist(), *spatial[-1, -1, :3].tolist()]
    assert (LATENTS_VERSION, actual_values) == (
        1,
        pytest.approx([-0.1129, 0.3126, -0.0292, 0.9555, -0.674, -0.6563], abs=1e-3),
    )
