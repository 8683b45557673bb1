"""CPU tests of the code paths that are enabled by default on a GPU."""

import copy
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn.attention import flex_attention
from torch.testing import assert_close

from model.batch import collate_examples
from model.cuda_graphs import (
    EAGER_EXECUTOR,
    CudaGraphExecutor,
    EagerExecutor,
    compile_layers,
    create_default_executor,
)
from prospect.embodiment import Camera
from tests.model.cpu_graphs import CPU, CompilingExecutor, CpuGraphExecutor, run_stream_batch
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames


@pytest.fixture(autouse=True)
def _reset_compiler():
    torch.compiler.reset()


def test_default_executor_uses_graphs_only_on_gpu(monkeypatch):
    assert create_default_executor(CPU) is EAGER_EXECUTOR
    assert isinstance(create_default_executor(torch.device("cuda")), CudaGraphExecutor)
    monkeypatch.setenv("TORCH_COMPILE_DISABLE", "1")
    assert create_default_executor(torch.device("cuda")) is EAGER_EXECUTOR


def test_graph_executor_result_survives_next_replay():
    executor = CpuGraphExecutor()
    numbers = torch.arange(23.0)
    results = [executor(torch.neg, numbers[:count] + count) for count in (1, 1, 23, 16)]
    assert_close(results, [-numbers[:count] - count for count in (1, 1, 23, 16)])
    assert len(executor) == 4


@pytest.mark.parametrize(
    "function", [lambda x: x * x.sum().item(), lambda x: x[x > 0], lambda x: x + torch.tensor([1.0])]
)
def test_kernel_recorder_uncapturable_function_raises(function):
    with pytest.raises((AssertionError, RuntimeError, NotImplementedError)):
        CpuGraphExecutor()(function, torch.ones(1))


@pytest.mark.integration
def test_agent_with_graphs_matches_eager():
    tiny = TinyModel(window=3, spatial={"restart_every": 4})
    word_counts = [1, 2, 3, 5, 8, 13, 21, 34, 55, 200]
    assert_close(
        run_stream_batch(tiny.build_agent(CpuGraphExecutor()), word_counts, 6),
        run_stream_batch(tiny.build_agent(), word_counts, 6),
        atol=1e-5,
        rtol=0,
    )


@pytest.mark.integration
def test_teachers_with_graphs_match_eager(tiny):
    sequences = [torch.from_numpy(generate_frames(count, count)) for count in (5, 1, 29, 3)]
    expected = [next(tiny.teachers.encode_sequences([sequence])) for sequence in sequences]
    assert_close(list(tiny.teachers.encode_sequences(sequences, executor=CpuGraphExecutor())), expected)


@pytest.mark.integration
def test_agent_after_warm_up_records_no_graphs():
    agent = TinyModel(window=2, keyframes=2).build_agent(CpuGraphExecutor())
    assert agent.warm_up(Camera(width=40, height=30)) > 0
    graph_count = len(agent.executor)
    for word_count, turn_count in (3, 12), (90, 3), (170, 3), (333, 3):
        stream = agent.start("left " * word_count)
        for frame in generate_frames(turn_count):
            agent.step([stream], frame[None])
    # The graphs are those of the encoders, and one for each length of the language model's input.
    assert len(agent.executor) == graph_count == 3 + 15


@pytest.mark.integration
def test_agent_late_turn_has_input_shapes_of_early_turn(tiny):
    class ShapeRecordingExecutor(EagerExecutor):
        def __call__(self, function, *inputs):
            shapes[-1].append([tensor.shape for tensor in inputs])
            return function(*inputs)

    agent = tiny.build_agent(ShapeRecordingExecutor())
    shapes = []
    stream = agent.start(INSTRUCTIONS[0])
    for frame in generate_frames(123):
        shapes.append([])
        agent.step([stream], frame[None])
        stream.executed = generate_chunks(1)[0]
    assert shapes[122] == shapes[10]


@pytest.mark.integration
@pytest.mark.filterwarnings("ignore:Dynamo detected a call")
def test_agent_step_traces_without_graph_breaks():
    class TracingExecutor(EagerExecutor):
        records_graphs = True

        def __call__(self, function, *inputs):
            return torch.compile(function, backend=counter, fullgraph=True)(*inputs)

    tiny = TinyModel()
    counter = CompileCounterWithBackend("eager")
    logits = []
    for agent in tiny.build_agent(TracingExecutor()), tiny.build_agent():
        logits.append(agent.step([agent.start("go")], generate_frames(1))[0].logits)
    assert counter.frame_count == 4
    np.testing.assert_allclose(*logits, atol=1e-5)


@pytest.mark.integration
def test_agent_varied_inputs_after_warm_up_do_not_recompile():
    tiny = TinyModel(window=2)
    counter = CompileCounterWithBackend("eager")
    agent = copy.deepcopy(tiny).build_agent(CompilingExecutor(counter))
    with ThreadPoolExecutor(1) as thread:  # As a server does.
        thread.submit(agent.warm_up, Camera(width=40, height=30), streams=2).result()
    compilations = counter.frame_count
    word_counts = [1, 9, 30, 70, 150, 160, 250, 333, 600]
    assert_close(
        run_stream_batch(agent, word_counts, 4),
        run_stream_batch(tiny.build_agent(), word_counts, 4),
        atol=1e-5,
        rtol=0,
    )
    assert counter.frame_count == compilations <= 26


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:flex_attention called without")
@pytest.mark.parametrize("use_lora", [False, True], ids=["plain", "LoRA and recomputation"])
def test_training_model_varied_packings_do_not_recompile(tiny, monkeypatch, use_lora):
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)  # No CPU kernel has a backward.
    eager = copy.deepcopy(tiny.training_model).train()
    counter = CompileCounterWithBackend("aot_eager")
    if use_lora:
        peft = pytest.importorskip("peft")
        eager.policy.enable_activation_checkpointing()
        adapters = peft.LoraConfig(target_modules=["q_proj", "up_proj"], init_lora_weights=False)
        peft.inject_adapter_in_model(adapters, eager.policy.language)
    compiled = copy.deepcopy(eager)
    counts = []
    compiled.policy.flex_on = "cpu"
    compile_layers(compiled, backend=counter, fullgraph=True)
    for turns in 11, 12, 19, 10, 13, 14, 20, 23, 27:
        windows = tiny.build_windows(
            INSTRUCTIONS[turns % 2],
            generate_frames(turns + 1),
            generate_chunks(turns),
            generate_chunks(turns, 1),
        )
        batch = collate_examples([windows], 0.25 / turns, 1 / turns)
        results = []
        for model in compiled, eager:
            loss = model(batch).total
            trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
            results.append([loss, *torch.autograd.grad(loss, trained)])
        assert_close(*results, atol=1e-5, rtol=0)
        counts.append(counter.frame_count)
    assert counts[1] == counts[-1] <= 10


def test_stream_when_dropped_frees_state_and_shares_no_storage(tiny):
    agent = tiny.build_agent()
    retained = agent.start("go")
    dropped = agent.start("stop")
    agent.step([retained, dropped], generate_frames(2))
    tensors = [*dropped.memory, *dropped.spatial.state]
    assert all(tensor.untyped_storage().nbytes() == tensor.nbytes for tensor in tensors)
    references = list(map(weakref.ref, [*tensors, dropped.cache_range]))
    del dropped, tensors
    assert not any(reference() is not None for reference in references)
