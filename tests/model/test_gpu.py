"""On a GPU, layers are compiled, turns are CUDA graphs, and training uses FlexAttention.

All results must match the CPU's. test_cuda_graphs.py checks the same paths without a GPU.
"""

import copy

import pytest
import torch
from torch.testing import assert_close

from model.agent import Agent
from model.batch import collate_examples
from model.cuda_graphs import EAGER_EXECUTOR, create_default_executor
from model.int8 import Int8Linear
from prospect.embodiment import Camera
from tests.model.cpu_graphs import run_stream_batch
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")

GPU = torch.device("cuda")
TOLERANCE = {"atol": 2e-3, "rtol": 0}
WORD_COUNTS = [1, 2, 3, 5, 8, 13, 21, 34, 55, 89, 200, 333]


@pytest.fixture(autouse=True)
def _reset_compiler_and_disable_tf32():
    torch.compiler.reset()
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield


def build_gpu_agent(tiny, executor=None):
    policy, spatial = copy.deepcopy((tiny.policy, tiny.spatial))
    return Agent(policy.move_for_inference(GPU), spatial.to(GPU), tiny.prompt_builder, executor)


@pytest.mark.parametrize("executor", [EAGER_EXECUTOR, None], ids=["eager", "graphs"])
@pytest.mark.parametrize("encoder", ["cut3r", "vggt", "infinite_vggt"])
def test_agent_on_gpu_matches_cpu(executor, encoder):
    tiny = TinyModel(spatial={"encoder": encoder, "restart_every": 11})
    assert_close(
        run_stream_batch(build_gpu_agent(tiny, executor), WORD_COUNTS, 18),
        run_stream_batch(tiny.build_agent(), WORD_COUNTS, 18),
        **TOLERANCE,
    )


def test_agent_bfloat16_graphs_match_eager():
    tiny = TinyModel(precision="bfloat16")
    logits = (
        run_stream_batch(build_gpu_agent(tiny, executor), WORD_COUNTS, 10)
        for executor in (None, EAGER_EXECUTOR)
    )
    assert_close(*logits, atol=0.1, rtol=0)


def test_agent_on_gpu_after_warm_up_compiles_and_records_nothing(tiny):
    agent = build_gpu_agent(tiny)
    agent.warm_up(Camera(width=40, height=30), streams=len(WORD_COUNTS))
    graph_count = len(agent.executor)
    with torch.compiler.set_stance("fail_on_recompile"):
        run_stream_batch(agent, WORD_COUNTS, 18)
    assert len(agent.executor) == graph_count > 0


@pytest.mark.parametrize(
    ("input_width", "output_width", "row_count"), [(256, 64, 250), (192, 37, 1), (12, 9, 20)]
)
@torch.no_grad()
def test_int8_linear_on_gpu_matches_cpu(input_width, output_width, row_count):
    layer = Int8Linear(torch.nn.Linear(input_width, output_width))
    inputs = torch.randn(row_count, input_width)
    expected = layer(inputs)
    assert_close(layer.to(GPU)(inputs.to(GPU)).cpu(), expected, atol=0.01, rtol=0)


def test_teachers_on_gpu_match_cpu(tiny):
    sequences = [torch.from_numpy(generate_frames(count, count)) for count in (5, 1, 29, 3)]
    teachers = copy.deepcopy(tiny.teachers).to(GPU)
    executor = create_default_executor(GPU)
    executor.prepare_modules(teachers)
    expected = list(tiny.teachers.encode_sequences(sequences))
    assert_close(list(teachers.encode_sequences(sequences, executor=executor)), expected, **TOLERANCE)


@pytest.mark.parametrize("variant", ["default", "sharded", "recomputed", "unisolated"])
def test_losses_and_gradients_on_gpu_match_cpu(variant):
    tiny = TinyModel(prediction={"mask": "unisolated"}) if variant == "unisolated" else TinyModel()
    gpu_model = copy.deepcopy(tiny.training_model).to(GPU).train()
    if variant == "recomputed":
        gpu_model.policy.enable_activation_checkpointing()
    gpu_model.compile_for_device(GPU, sharded=variant == "sharded")
    for turns, rows in (19, 2), (11, 1), (2, 1), (27, 3), (13, 1):
        windows = tiny.build_windows(
            INSTRUCTIONS[0],
            generate_frames(turns + 1),
            generate_chunks(turns, 1),
            generate_chunks(turns, 2),
            "key",
        )
        batch = collate_examples([windows[row::rows] for row in range(rows)], 0.25 / turns, 1 / turns)
        results = []
        for model, device_batch in (gpu_model, batch.to(GPU)), (tiny.training_model, batch):
            loss = model(device_batch).total
            results.append(
                [tensor.cpu() for tensor in (loss, *torch.autograd.grad(loss, list(model.parameters())))]
            )
        assert_close(*results, **TOLERANCE)
