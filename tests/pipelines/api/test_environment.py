"""The Gymnasium environment, on both simulators."""

import gzip
import json
import warnings

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from pipelines.api import InputError, load_agent, load_results, make_env, run_recipe
from prospect.embodiment import Camera, Embodiment
from tests.support import DATA, FORWARD, LEFT, STOP, build_simulator_settings, load_json

EPISODES = DATA / "habitat/episodes.json.gz"
SCENES = DATA / "habitat/scenes"
EMBODIMENT = Embodiment(camera=Camera(width=40, height=30))
METRICS = "ne", "sr", "spl", "osr", "ndtw", "sdtw", "collisions"


@pytest.fixture(scope="module")
def env():
    with make_env(EPISODES, scenes=SCENES, embodiment=EMBODIMENT, simulator="builtin", max_steps=3) as env:
        yield env


@pytest.mark.integration
@pytest.mark.parametrize("backend", ["builtin", "habitat"])
def test_environment_passes_gymnasium_checker_without_warnings(backend):
    python = build_simulator_settings(backend).python
    with (
        make_env(EPISODES, scenes=SCENES, embodiment=EMBODIMENT, simulator=backend, python=python) as env,
        warnings.catch_warnings(),
    ):
        warnings.simplefilter("error", UserWarning)
        check_env(env)


@pytest.mark.parametrize(
    "backend",
    [pytest.param("builtin", marks=pytest.mark.integration), pytest.param("habitat", marks=pytest.mark.long)],
)
def test_environment_metrics_equal_evaluator(backend, tmp_path, in_process_workers):
    python = build_simulator_settings(backend).python
    dataset = load_json(EPISODES)
    episodes = tmp_path / "episodes.json.gz"
    episodes.write_bytes(gzip.compress(json.dumps(dataset | {"episodes": dataset["episodes"][:3]}).encode()))
    files = {"episodes": episodes, "scenes": SCENES, "gt": DATA / "habitat/gt_r2r.json.gz"}
    settings = {"checkpoint": DATA / "checkpoint", "max_steps": 10, "lighting": "dusk"}
    (tmp_path / "recipe.yaml").write_text("stages: {score: {kind: eval, episodes: house, simulators: 1}}")
    overrides = {"data.house": files, "stages.score": settings, "simulator.backend": backend}
    run_recipe(tmp_path / "recipe.yaml", tmp_path / "root", overrides | {"simulator.python": python})

    agent = load_agent(DATA / "checkpoint", device="cpu")
    rows = load_results(tmp_path / "root").to_pylist()
    assert len(rows) == 3
    with make_env(**files, **settings, simulator=backend, python=python) as env:
        for row in rows:
            observation, info = env.reset(options={"episode_id": row["episode_id"]})
            stream = agent.start(observation["instruction"])
            actions = []
            infos = [info]
            while "metrics" not in infos[-1]:
                if not actions:
                    actions += agent.step([stream], observation["rgb"][None])[0].chunk
                observation, *_, info = env.step(actions.pop(0))
                infos.append(info)
            assert [info["pose"].tolist() for info in infos] == row["poses"]
            assert [info["distance_to_goal"] for info in infos] == row["distances"]
            assert info["metrics"] == {name: row[name] for name in METRICS}


def test_stop_terminates_and_step_limit_truncates(env):
    env.reset(seed=0)
    assert [env.step(action)[1:4] for action in (FORWARD, LEFT, LEFT)] == [
        (0, False, False), (0, False, False), (0, False, True),
    ]  # fmt: skip
    with pytest.raises(gymnasium.error.ResetNeeded):
        env.step(LEFT)
    env.reset()
    assert env.step(np.int64(STOP))[2:4] == (True, False)


def test_invalid_action_or_option_is_rejected(env):
    env.reset(options={"episode_id": env.episode_ids[-1]})
    for action in 4, -1, 1.5, "left":
        with pytest.raises(InputError, match="`action` must be"):
            env.step(action)
    for options, expected_message in ({"episode": 1}, "no option"), ({"episode_id": "x"}, "no episode"):
        with pytest.raises(InputError, match=expected_message):
            env.reset(options=options)


@pytest.mark.long
def test_vector_environment_of_generated_episodes_rewards_success(root):
    def build_env():
        return make_env(root / "unseen", checkpoint=root / "train2", simulator="builtin", success_distance=99)

    envs = gymnasium.vector.SyncVectorEnv([build_env] * 2)
    try:
        observations, _ = envs.reset(seed=0)
        _, rewards, terminated, _, info = envs.step([STOP, LEFT])
    finally:
        envs.close()
    assert observations["rgb"].shape == (2, 48, 64, 3)
    assert rewards.tolist() == terminated.tolist() == info["metrics"]["sr"].tolist() == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({}, "needs `scenes`"),
        ({"scenes": SCENES, "max_steps": 0}, "max_steps"),
        ({"scenes": SCENES, "render_mode": "human"}, "render_mode"),
        ({"scenes": SCENES, "embodiment": EMBODIMENT, "checkpoint": DATA / "checkpoint"}, "not both"),
        ({"scenes": DATA}, "does not exist"),
    ],
)
def test_make_env_rejects_invalid_arguments(arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        make_env(EPISODES, **arguments)
