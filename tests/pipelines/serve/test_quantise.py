"""Quantised inference on the CPU, with the same code that runs on a GPU."""

import subprocess
import sys

import numpy as np
import pytest
import torch

from benchmarks.common import build_model_config
from benchmarks.precision import count_bytes, count_weight_bytes
from model.agent import Agent
from model.int8 import Int8Linear
from model.quantise import Nf4Linear, build_quantised_agent, load_quantised
from tests.model.cpu_graphs import CpuGraphExecutor, KernelRecorder
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames
from tests.pipelines.serve.robots import compute_local_chunks, request_chunks, run_server


def compute_logits(agent):
    stream = agent.start(INSTRUCTIONS[0])
    turn_logits = []
    for image, chunk in zip(generate_frames(10), generate_chunks(10), strict=True):
        turn_logits.append(agent.step([stream], image[None])[0].logits)
        stream.executed = chunk
    return np.stack(turn_logits)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(("bits", "tolerance"), [(8, 0.02), (4, 0.15)])
def test_quantised_logits_are_close_to_full_precision(precision, bits, tolerance):
    tiny = TinyModel(precision=precision)
    expected_logits = compute_logits(tiny.build_agent())
    agent = build_quantised_agent(tiny.policy, tiny.teachers.spatial, tiny.prompt_builder, bits, "cpu")
    assert (
        0
        < np.linalg.norm(compute_logits(agent) - expected_logits)
        < tolerance * np.linalg.norm(expected_logits)
    )
    assert not any(type(layer) is torch.nn.Linear for layer in agent.policy.language.base_model.modules())
    assert count_weight_bytes(agent) == count_bytes(tiny.config, bits)["weights"]


def test_server_with_quantised_checkpoint_matches_local_agent(checkpoint):
    agent = load_quantised(checkpoint, 4)
    frames = generate_frames(3)
    with run_server(agent) as server:
        chunks = request_chunks(server.create_client().open(INSTRUCTIONS[0]), frames)
    assert chunks == compute_local_chunks(agent, INSTRUCTIONS[0], frames)


@pytest.mark.parametrize("bits", [8, 4])
def test_quantised_agent_with_graph_replay_matches_eager(checkpoint, bits):
    eager_agent = load_quantised(checkpoint, bits)
    graph_agent = Agent(
        eager_agent.policy, eager_agent.spatial, eager_agent.prompt_builder, CpuGraphExecutor()
    )
    np.testing.assert_allclose(compute_logits(graph_agent), compute_logits(eager_agent), atol=1e-4)


@pytest.mark.integration
@pytest.mark.parametrize("layer_type", [Nf4Linear, Int8Linear])
@torch.no_grad()
def test_quantised_layer_compiles_without_graph_break(layer_type):
    layer = layer_type(torch.nn.Linear(64, 32))
    inputs = torch.randn(2, 5, 64)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="aot_eager")(inputs), layer(inputs))


def compute_relative_error(linear, inputs):
    with torch.no_grad():
        return (Int8Linear(linear)(inputs) - linear(inputs)).norm() / linear(inputs).norm()


@pytest.mark.parametrize(
    ("input_width", "output_width", "row_count"), [(256, 64, 40), (192, 37, 1), (12, 9, 20)]
)
def test_int8_linear_any_shape_matches_float(input_width, output_width, row_count):
    torch.manual_seed(0)
    linear = torch.nn.Linear(input_width, output_width)
    inputs = torch.randn(row_count, input_width)
    assert compute_relative_error(linear, inputs) < 0.015


def test_int8_linear_outlier_channel_rotation_reduces_error(monkeypatch):
    torch.manual_seed(0)
    linear = torch.nn.Linear(1024, 64).requires_grad_(False)
    inputs = torch.randn(40, 1024)
    inputs[:, 3] = 50
    linear.weight[:, 3] = 0
    rotated_error = compute_relative_error(linear, inputs)
    monkeypatch.setattr("model.int8.MAX_ROTATION_SIZE", 1)
    assert rotated_error < compute_relative_error(linear, inputs) / 3


def test_int8_linear_forward_never_unpacks_weights():
    layer = Int8Linear(torch.nn.Linear(256, 512))
    with KernelRecorder() as recorder:
        layer(torch.randn(20, 256))
    assert max(written.numel() for *_, written in recorder.kernels) < layer.weight.numel()


@pytest.mark.parametrize(("bits", "max_bytes"), [(8, 9.5e9), (4, 6.5e9)])
@pytest.mark.integration
def test_quantised_paper_model_fits_in_11_gb(bits, max_bytes):
    assert 5e9 < sum(count_bytes(build_model_config("paper"), bits).values()) < max_bytes


@pytest.mark.long
def test_quantise_import_opens_no_connection():
    program = (
        "import sys; seen = []; sys.addaudithook(lambda event, _: event in "
        "('socket.connect', 'socket.getaddrinfo') and (seen.append(event), 1 / 0)); "
        "import model.quantise; print(seen)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
