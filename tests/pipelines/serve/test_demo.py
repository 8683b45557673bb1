"""The demo's trained checkpoint, driven over HTTP through the houses that it was evaluated in."""

import os
from pathlib import Path

import pytest

from infra.storage.tables import read_table
from model.agent import Agent
from model.card import Card
from navigation.episodes import read_episodes
from navigation.simulators import Simulator, SimulatorSettings
from pipelines.core.episode_datasets import EPISODES_FILE, SCENES_DIRECTORY, EpisodeTask
from pipelines.core.outputs import locate_output
from tests.pipelines.serve.robots import roll_out_both_routes, run_server
from tests.support import STOP

ROOT = Path(os.environ.get("PROSPECT_DEMO", "runs/demo"))


@pytest.mark.long
@pytest.mark.skipif(not (ROOT / "stage2").exists(), reason="no demo run in runs/demo or $PROSPECT_DEMO")
def test_demo_checkpoint_on_both_routes_matches_evaluation_actions():
    checkpoint, unseen, results = (
        locate_output(str(ROOT / stage)) for stage in ("train2", "unseen", "stage2")
    )
    rows = read_table(results / "results.parquet", ["episode_id", "actions"]).to_pylist()
    episodes = {episode.id: episode for episode in read_episodes(unseen / EPISODES_FILE)}
    embodiment = Card.read(checkpoint).embodiment
    assert len(rows) == len(episodes)
    with (
        Simulator.start(SimulatorSettings(backend="builtin"), embodiment) as simulator,
        run_server(Agent.load(checkpoint), embodiment, max_steps=120, max_spin=120 * 15) as server,
    ):
        for row in rows:
            episode = episodes[row["episode_id"]]
            actions = row["actions"] + [STOP] * (STOP not in row["actions"])
            task = EpisodeTask("unseen", episode, unseen / SCENES_DIRECTORY / episode.scene)
            assert roll_out_both_routes(server, simulator, task) == (actions, actions), episode.id
