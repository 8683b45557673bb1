"""Rendering and the preflight checks on a real NVIDIA GPU."""

import numpy as np
import pytest
import torch
from PIL import Image

from infra.cluster.resources import Resources
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.orchestration.cuda import check_cuda, list_gpu_ids, query_driver
from pipelines.orchestration.preflight import StageRequirements, check_rendering, find_worker_problems
from prospect.embodiment import Camera, Embodiment
from tests.support import DATA, load_json

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

FRAMES = DATA / "habitat/frames"


def test_gpu_frames_match_habitat_recordings(backend):
    """The recordings are llvmpipe's. OpenGL leaves the details of texture filtering to the driver."""
    with Simulator.start(backend, Embodiment(camera=Camera(width=320, height=240)), gpu=True) as simulator:
        assert "llvmpipe" not in simulator.get_renderer_name()
        simulator.load(DATA / "habitat/scenes/house/house.glb")
        recordings = load_json(FRAMES / "frames.json")["frames"]
        poses = [(*recording["position"], recording["yaw"]) for recording in recordings]
        frames = simulator.render_frames(poses)
        assert np.array_equal(simulator.render_frames(poses[::-1])[::-1], frames)
    expected = [np.array(Image.open(FRAMES / recording["file"]).convert("RGB")) for recording in recordings]
    assert abs(frames.astype(float) - expected).mean() < 2


def test_simulator_without_gpu_flag_renders_on_gpu_host():
    assert "builtin 1 renders on" in check_rendering(SimulatorSettings(backend="builtin"), [])


def test_driver_query_agrees_with_torch():
    assert len(list_gpu_ids()) == torch.cuda.device_count()
    description = check_cuda()
    assert torch.cuda.get_device_name(0) in description
    assert f"driver {query_driver().version}" in description


def test_preflight_passes_for_gpu_workers(backend):
    assert find_worker_problems([StageRequirements("eval", Resources(gpus=1), True, backend)]) == []
