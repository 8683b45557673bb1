import numpy as np
import pytest
import torch

from model.agent import Agent
from model.tokens.chunks import PREFIXES
from model.tokens.prompt_builder import PlaceholderToken
from prospect.actions import Action, is_complete
from prospect.errors import InputError
from tests.model.tiny import INSTRUCTIONS, TinyModel, generate_chunks, generate_frames
from tests.support import LEFT, STOP


def run_episode(agent, instruction, images, executed):
    stream = agent.start(instruction)
    decisions = []
    for image, chunk in zip(images, executed, strict=False):
        decisions += agent.step([stream], image[None])
        stream.executed = chunk
    return decisions


@pytest.mark.parametrize(
    "fields",
    [
        {},
        {"action_history": "masked"},
        pytest.param(
            {"action_history": "masked", "prediction": {"mask": "leaky", "heads": 1}},
            marks=pytest.mark.integration,
        ),
        pytest.param({"fusion": {"form": "literal"}}, marks=pytest.mark.integration),
        pytest.param({"spatial": {"restart_every": 5}}, marks=pytest.mark.integration),
        pytest.param({"window": 3, "keyframes": 0}, marks=pytest.mark.integration),
        pytest.param({"keyframe_tokens": "all"}, marks=pytest.mark.integration),
        pytest.param(
            {"fusion": {"form": "none"}, "prediction": {"targets": "none"}}, marks=pytest.mark.integration
        ),
        pytest.param({"prediction": {"mask": "leaky", "heads": 1}}, marks=pytest.mark.integration),
        pytest.param({"prediction": {"mask": "unisolated", "heads": 1}}, marks=pytest.mark.integration),
        pytest.param({"spatial": {"encoder": "vggt"}}, marks=pytest.mark.integration),
        pytest.param({"spatial": {"encoder": "infinite_vggt"}}, marks=pytest.mark.integration),
    ],
    ids=str,
)
def test_agent_logits_equal_training_forward_pass(fields):
    tiny = TinyModel(**fields)
    turns = 27
    images = generate_frames(turns + 1)
    executed = generate_chunks(turns, 1)
    expert = [
        chunk if turn % 3 else other
        for turn, (chunk, other) in enumerate(zip(executed, generate_chunks(turns, 2), strict=True))
    ]
    expert[-1] = executed[-1] = (LEFT, STOP)
    windows = tiny.build_windows(INSTRUCTIONS[0], images, executed, expert)
    assert len(windows) > 3
    training_logits = (
        tiny.compute_losses([windows[:1], windows[1:]]).logits[:, tiny.prompt_builder.actions].detach()
    )
    decisions = run_episode(tiny.build_agent(), INSTRUCTIONS[0], images, executed)
    agent_logits = np.concatenate(
        [decision.get_step_logits(chunk) for decision, chunk in zip(decisions, expert, strict=True)]
    )
    np.testing.assert_allclose(agent_logits, training_logits, atol=1e-5)


@torch.no_grad()
@pytest.mark.parametrize("seed", range(4))
def test_agent_single_pass_matches_greedy_decoding(seed):
    """The reference is transformers' own causal model, run afresh for each token."""
    tiny = TinyModel(seed=seed)
    images = generate_frames(6, seed)
    agent = tiny.build_agent()
    language = tiny.policy.language
    actions = tiny.prompt_builder.actions
    vision_tokens = tiny.policy.encode_frames(
        torch.from_numpy(images), next(tiny.teachers.encode_sequences([torch.from_numpy(images)]))[1]
    )
    stream = agent.start(INSTRUCTIONS[1])
    tokens = []
    chunk = ()
    for turn, image in enumerate(images):
        tree = tiny.prompt_builder.build_turn_input(INSTRUCTIONS[1], turn, len(tokens), chunk)
        tokens += tree.tokens[: tree.tip + 1]
        chunk = ()
        probability = 1.0
        while not is_complete(chunk):
            ids = torch.tensor(tokens + [actions[action] for action in chunk])
            embeddings = language.get_input_embeddings()(ids.clamp(min=0))
            embeddings[ids == PlaceholderToken.FRAME] = vision_tokens[: turn + 1].flatten(0, 1)
            best = language(inputs_embeds=embeddings[None]).logits[0, -1, actions].softmax(0).max(0)
            chunk = (*chunk, Action(int(best.indices)))
            probability = probability * float(best.values)
        (decision,) = agent.step([stream], image[None])
        assert decision.chunk == chunk
        assert decision.probability(chunk) == pytest.approx(probability, rel=1e-4)


def test_decision_chunk_probabilities_sum_to_one(tiny):
    (decision,) = run_episode(tiny.build_agent(), INSTRUCTIONS[0], generate_frames(1), generate_chunks(1))
    candidates = [(*prefix, action) for prefix in PREFIXES for action in Action]
    chunks = [chunk for chunk in candidates if is_complete(chunk)]
    assert (len(PREFIXES) - 1, len(set(chunks))) == (39, 121)
    assert sum(map(decision.probability, chunks)) == pytest.approx(1)


def test_agent_staggered_streams_match_unbatched_streams(tiny):
    agent = tiny.build_agent()
    delays = [0, 3, 8]
    turns = 18
    episodes = [
        (INSTRUCTIONS[index % 2], generate_frames(turns, index), generate_chunks(turns, index))
        for index in range(len(delays))
    ]
    unbatched = [run_episode(agent, *episode) for episode in episodes]
    streams = [agent.start(instruction) for instruction, *_ in episodes]
    for step in range(turns + max(delays)):
        active = [(index, step - delay) for index, delay in enumerate(delays) if 0 <= step - delay < turns]
        decisions = agent.step(
            [streams[index] for index, _ in active],
            np.stack([episodes[index][1][turn] for index, turn in active]),
        )
        for (index, turn), decision in zip(active, decisions, strict=True):
            np.testing.assert_allclose(decision.logits, unbatched[index][turn].logits, atol=1e-5)
            streams[index].executed = episodes[index][2][turn]


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_agent_load_without_predictors_gives_same_logits(tmp_path, precision):
    tiny = TinyModel(precision=precision, window=2)
    tiny.save_checkpoint(tmp_path)
    (tmp_path / "predictors.safetensors").unlink()
    loaded = Agent.load(tmp_path)
    episode = (INSTRUCTIONS[0], generate_frames(5), generate_chunks(5))
    for actual, expected in zip(
        run_episode(loaded, *episode), run_episode(tiny.build_agent(), *episode), strict=True
    ):
        np.testing.assert_allclose(actual.logits, expected.logits, atol=1e-5)
    assert loaded.policy.language.base_model.rotary_emb.inv_freq.dtype == torch.float32


def test_agent_load_missing_or_misshapen_tensor_reports_name(tiny, tmp_path):
    def corrupt_tensors(tensors):
        del tensors["policy.fusion.w_k.weight"]
        return tensors | {"policy.projector.fc1.bias": torch.zeros(3)}

    tiny.save_checkpoint(tmp_path, corrupt_tensors)
    with pytest.raises(InputError, match=r"(?s)fusion.w_k.weight is missing.*fc1.bias is \[3\], not \[32\]"):
        Agent.load(tmp_path)
