"""The server's responses to sessions, over real connections."""

import asyncio
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from model.agent import Agent, Stream
from navigation.episodes import read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.core.episode_datasets import EpisodeTask
from pipelines.rollout.episode import RolloutConfig
from pipelines.rollout.loop import roll_out
from pipelines.serve.action_limiter import ActionLimiter
from pipelines.serve.batcher import Batcher, StreamHandle
from prospect.client import Client, ServerError
from prospect.protocol import Limits
from tests.model.tiny import INSTRUCTIONS, generate_frames
from tests.pipelines.serve.robots import (
    ROBOT,
    TOKEN,
    LossyRelay,
    compute_local_chunks,
    encode_upload,
    find_stopping_episode,
    request_chunks,
    roll_out_both_routes,
    run_server,
)
from tests.support import DATA, FORWARD, LEFT, RIGHT, STOP

INSTRUCTION = INSTRUCTIONS[0]


@pytest.mark.integration
def test_both_routes_match_evaluation_rollout(agent):
    house = DATA / "habitat/scenes/house/house.glb"
    tasks = [
        EpisodeTask("reference", episode, house)
        for episode in read_episodes(DATA / "habitat/episodes.json.gz")[::7][:3]
    ]
    with (
        Simulator.start(SimulatorSettings(backend="builtin"), ROBOT) as simulator,
        run_server(agent, max_steps=42) as server,
    ):
        rollouts = list(roll_out(tasks, [simulator], agent, RolloutConfig(max_steps=42), batch=3))
        for evaluated in rollouts:
            actions = [*sum(evaluated.executed, ()), STOP]  # Evaluation appends no STOP at its step limit.
            assert roll_out_both_routes(server, simulator, evaluated.task) == (actions, actions)
    assert len({tuple(evaluated.executed) for evaluated in rollouts}) == 3


def test_step_response_has_probability_and_timing(server, agent):
    (decision,) = agent.step([agent.start(INSTRUCTION)], generate_frames(1))
    with server.create_client().open(INSTRUCTION) as session:
        response = session.step(generate_frames(1)[0], lossless=True)
    assert (response.turn, response.actions, response.ended) == (0, decision.chunk, None)
    assert response.probability == pytest.approx(decision.probability(decision.chunk))
    assert 0 < response.timing.model_ms < response.timing.server_ms
    assert session.embodiment == ROBOT


@pytest.mark.integration
def test_concurrent_sessions_on_lossy_network_match_local_agent(agent):
    episodes = [(f"{INSTRUCTIONS[i % 2]} {'left ' * i}".strip(), generate_frames(11, i)) for i in range(16)]

    def run_robot(episode):
        with Client(relay.url, TOKEN, retries=30).open(episode[0]) as session:
            return [session.step(image, lossless=True) for image in episode[1]]

    with (
        run_server(agent) as server,
        LossyRelay(server.url, 0.06) as relay,
        ThreadPoolExecutor(16) as executor,
    ):
        responses = list(executor.map(run_robot, episodes))
        assert server.create_client().get_health().sessions == 0  # No retried POST leaked a session.
    assert min(relay.drop_counts.values()) >= 5
    assert max(response.timing.batch for robot_responses in responses for response in robot_responses) > 1
    assert [[response.actions for response in robot_responses] for robot_responses in responses] == [
        compute_local_chunks(agent, *episode) for episode in episodes
    ]


def test_repeated_turn_is_idempotent(server, agent):
    images = generate_frames(4)
    session = server.create_client().open(INSTRUCTION)

    def put_turn(turn, image):
        return server.send_request("PUT", f"/sessions/{session.id}/turns/{turn}", data=encode_upload(image))

    with ThreadPoolExecutor(6) as executor:
        first, *others = executor.map(lambda _: put_turn(0, images[0]).json(), range(6))
    assert others == [first] * 5
    early = put_turn(2, images[2])
    assert (early.status_code, early.json()["detail"][:33]) == (409, "This session is at turn 1, not 2.")
    assert put_turn(0, images[3]).json() == first
    assert request_chunks(session, images) == compute_local_chunks(agent, INSTRUCTION, images)
    assert put_turn(0, images[0]).json() == first


def test_retry_after_timeout_runs_no_second_step(checkpoint, agent, monkeypatch):
    slow_agent = Agent.load(checkpoint)
    calls = []
    with run_server(slow_agent) as server:
        original_step = slow_agent.step

        def step_slowly(*arguments):
            calls.append(arguments)
            time.sleep(0.3)
            return original_step(*arguments)

        monkeypatch.setattr(slow_agent, "step", step_slowly)
        session = server.create_client(timeout=0.1, retries=30).open(INSTRUCTION)
        assert request_chunks(session, generate_frames(2)) == compute_local_chunks(
            agent, INSTRUCTION, generate_frames(2)
        )
    assert len(calls) == 2


def test_session_after_stop_returns_stop_on_both_routes(stopping_agent):
    episode = find_stopping_episode(stopping_agent)
    images = episode.frames
    expected = episode.chunks + [(STOP,)] * (len(episode.frames) - len(episode.chunks))
    with run_server(stopping_agent, max_sessions=1) as server:
        session = server.create_client().open(episode.instruction)
        streamvln_client = server.create_streamvln_client(episode.instruction)
        assert request_chunks(session, images) == expected
        assert session.step(images[0]).ended == "stopped"
        assert [
            streamvln_client.step(image) for image in images
        ] == expected  # The ended session does not count.
        assert [streamvln_client.response.json()["ended"], streamvln_client.response.status_code] == [
            "stopped",
            200,
        ]


@pytest.mark.parametrize(
    ("limits", "chunks", "expected_last"),
    [
        ({}, [(LEFT,) * 4] * 13, ((STOP,), "spinning")),
        ({}, [(LEFT, RIGHT) * 2] * 13, ((STOP,), "spinning")),
        ({}, [(LEFT,) * 4] * 11 + [(LEFT, LEFT, LEFT, FORWARD)] + [(LEFT,) * 4] * 12, ((LEFT,) * 4, None)),
        ({"max_spin": 90}, [(RIGHT,) * 4] * 2, ((RIGHT, RIGHT, STOP), "spinning")),
        ({"max_steps": 5}, [(FORWARD,) * 4] * 2, ((FORWARD, STOP), "step_limit")),
        ({"max_steps": 5}, [(FORWARD,) * 4, (STOP,)], ((STOP,), "stopped")),
    ],
)
def test_action_limiter_stops_at_first_action_over_limit(limits, chunks, expected_last):
    limiter = ActionLimiter(Limits(**limits), 15)
    assert [limiter.limit_chunk(chunk) for chunk in chunks] == [
        *((chunk, None) for chunk in chunks[:-1]),
        expected_last,
    ]


@pytest.mark.parametrize(
    ("limits", "end_reason", "expected_text"),
    [({"max_spin": 20}, "spinning", "over 20 degrees"), ({"max_steps": 6}, "step_limit", "6 actions")],
)
def test_session_over_limit_reports_reason(agent, limits, end_reason, expected_text):
    with run_server(agent, **limits) as server:
        session = server.create_client().open(INSTRUCTION)
        response = next(response for response in map(session.step, generate_frames(20)) if response.ended)
        next_response = session.step(generate_frames(1)[0])
    assert (response.actions[-1], response.ended, response.probability) == (STOP, end_reason, None)
    assert expected_text in response.reason
    assert (next_response.actions, next_response.reason) == ((STOP,), response.reason)


def test_model_failure_ends_only_affected_sessions(checkpoint, agent, monkeypatch):
    faulty_agent = Agent.load(checkpoint)
    (image,) = generate_frames(1)
    with run_server(faulty_agent) as server:
        with monkeypatch.context() as patch:
            patch.setattr(faulty_agent, "step", lambda *_: 1 / 0)
            session = server.create_client().open(INSTRUCTION)
            response = session.step(image)
        assert (response.actions, response.ended, session.step(image).ended) == ((STOP,), "fault", "fault")
        assert request_chunks(server.create_client().open(INSTRUCTION), [image]) == compute_local_chunks(
            agent, INSTRUCTION, [image]
        )
        faulty_agent.policy.projector.fc1.bias.data.fill_(float("nan"))
        assert server.create_client().open(INSTRUCTION).step(image).ended == "fault"


def test_batcher_with_failing_request_serves_other_requests(checkpoint, agent, monkeypatch):
    faulty_agent = Agent.load(checkpoint)
    batcher = Batcher(faulty_agent)
    batcher.warm_up(ROBOT.camera, 4)
    batches = []

    def step(group, images):
        batches.append([stream.instruction for stream in group])
        time.sleep(0.1)  # Let the other requests queue up into one batch.
        if "too long" in batches[-1]:
            raise MemoryError
        return agent.step(group, images)

    async def step_concurrently():
        return await asyncio.gather(
            *(
                batcher.step(StreamHandle(text), generate_frames(1)[0])
                for text in (INSTRUCTION, INSTRUCTION, "too long", INSTRUCTION)
            )
        )

    monkeypatch.setattr(faulty_agent, "step", step)
    (chunk,) = compute_local_chunks(agent, INSTRUCTION, generate_frames(1))
    results = asyncio.run(step_concurrently())
    assert [result and result.chunk for result in results] == [chunk, chunk, None, chunk]
    assert any("too long" in texts and INSTRUCTION in texts for texts in batches)


def count_streams():
    gc.collect()
    return sum(type(instance) is Stream for instance in gc.get_objects())


@pytest.mark.integration
def test_session_expires_only_when_idle(agent):
    initial_count = count_streams()
    with run_server(agent, idle_seconds=0.8) as server:
        idle = server.create_client().open(INSTRUCTION)
        busy = server.create_client().open(INSTRUCTION)
        (image,) = generate_frames(1)
        idle.step(image)
        while server.create_client().get_health().sessions == 2:
            busy.step(image)
            time.sleep(0.1)
        assert not busy.step(image).ended
        with pytest.raises(ServerError, match="may have expired") as raised:
            idle.step(image)
        busy.close()
        assert (raised.value.status, count_streams()) == (404, initial_count)


@pytest.mark.long
def test_server_after_10_000_turns_has_constant_memory(agent, tmp_path):
    """Half of the sessions are closed, and half are abandoned. All are recorded."""
    images = [encode_upload(image) for image in generate_frames(50)]
    sizes = []

    def run_robot(index):
        session = server.create_client().open(INSTRUCTION)
        assert all(session.step(image).timing for image in images)
        if index % 2:
            session.close()

    with (
        run_server(agent, record=tmp_path, idle_seconds=2, max_sessions=64, max_spin=1e6) as server,
        ThreadPoolExecutor(10) as executor,
    ):
        for _ in range(10):
            list(executor.map(run_robot, range(20)))
            while server.create_client().get_health().sessions:
                time.sleep(0.2)
            sizes.append((count_streams(), psutil.Process().memory_info().rss / 2**20))
    print("streams and MiB after each 1,000 turns:", sizes)
    assert sizes[-1][0] == sizes[0][0]
    assert sizes[-1][1] - sizes[1][1] < 5
