"""`prospect eval --policy`, with workers in this process and a real server on a loopback port."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from model.agent import Agent
from pipelines.cli import main
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.reuse import collect_fingerprint_inputs, get_fingerprint
from pipelines.eval.job import EvalJob
from pipelines.eval.storage import read_stored_result
from tests.pipelines.eval.scripted import get_cli_error, get_cli_json
from tests.pipelines.serve.robots import TOKEN, make_random_checkpoint, run_server
from tests.support import DATA, load_json

PLUGIN_SOURCE = """
from prospect.settings import Settings

class TurnSettings(Settings):
    action: int = 2

class Turn:
    settings_class = TurnSettings

    def __init__(self, settings):
        self.action = settings.action

    def start(self, instruction):
        return None

    def step(self, states, frames):
        return [[self.action, 0] for _ in states]
"""
SMALL_CAMERA = "embodiment.camera={width: 40, height: 30}"

pytestmark = [pytest.mark.integration, pytest.mark.usefixtures("in_process_workers")]


@pytest.fixture
def command(tmp_path):
    """The arguments of `prospect eval` on three episodes, without a checkpoint or a policy."""
    episodes_path = tmp_path / "episodes.json"
    episodes_path.write_text(
        json.dumps({"episodes": load_json(DATA / "habitat/episodes.json.gz")["episodes"][:3]})
    )
    paths = f"--episodes={episodes_path}", f"--scenes={DATA}/habitat/scenes", f"--out={tmp_path}/root"
    return "eval", *paths


@pytest.fixture(scope="module")
def served_checkpoint(tmp_path_factory):
    return make_random_checkpoint(tmp_path_factory.mktemp("served") / "local", stops=False)


@pytest.fixture(scope="module")
def server(served_checkpoint):
    """It has fewer sessions than there are episodes."""
    with run_server(Agent.load(served_checkpoint), max_sessions=2, max_steps=12) as server:
        yield server


def run_evaluation(capsys, command, *arguments):
    summary = get_cli_json(capsys, *command, *arguments, "simulator.backend=builtin")
    return Path(summary["outputs"].get("eval") or summary["outputs"]["evals"])


def read_actions(directory):
    return [episode.actions.tolist() for episode in read_stored_result(directory).episodes]


def test_builtin_policies_are_scored_and_reported_beside_checkpoint(command, checkpoint, tmp_path, capsys):
    policies = "--policy=expert", "--policy=random", "--policy=forward"
    run_evaluation(capsys, command, *policies, checkpoint, "max_steps=80", "success_distance=1")
    report = get_cli_json(capsys, "report", tmp_path / "root")
    results = {result["name"].rpartition("/")[2]: result for result in report["results"]}
    assert list(results) == ["tiny", "expert", "random", "forward"]
    assert (results["expert"]["sr"], results["forward"]["sr"]) == (1, 0)
    assert results["expert"]["training_overlap"]["episodes"] == 0
    assert all(comparison["comparable"] for comparison in report["comparisons"])


def test_plugin_policy_settings_and_source_determine_reuse(command, tmp_path, monkeypatch, capsys):
    source_path = tmp_path / "turning_policy.py"
    source_path.write_text(PLUGIN_SOURCE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr("prospect.plugins._loaded_modules", set())
    arguments = "--policy=turning_policy:Turn", SMALL_CAMERA
    directory = run_evaluation(capsys, command, *arguments)
    assert read_actions(directory) == [[2, 0]] * 3
    assert run_evaluation(capsys, command, *arguments, "policy_settings.action=2") == directory
    assert (
        read_actions(run_evaluation(capsys, command, *arguments, "policy_settings.action=3")) == [[3, 0]] * 3
    )
    source_path.write_text(PLUGIN_SOURCE + "# An edit.\n")
    assert "--stale" in get_cli_error(capsys, *command, *arguments, "simulator.backend=builtin")


def test_policy_worker_imports_no_torch():
    modules = "pipelines.eval.job, pipelines.eval.policies.expert, pipelines.eval.policies.random"
    subprocess.run(
        [sys.executable, "-c", f"import sys, {modules}; assert 'torch' not in sys.modules"], check=True
    )


def test_server_on_both_protocols_matches_local_checkpoint(
    command, server, served_checkpoint, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("PROSPECT_TOKEN", TOKEN)
    expected = read_actions(run_evaluation(capsys, command, served_checkpoint, "max_steps=12"))
    assert len(set(map(tuple, expected))) > 1
    assert read_actions(run_evaluation(capsys, command, f"--policy={server.url}", "max_steps=12")) == expected
    assert server.create_client().get_health().sessions == 0
    arguments = f"--policy={server.url}/eval_vln", "max_steps=12", SMALL_CAMERA
    assert read_actions(run_evaluation(capsys, command, *arguments)) == expected
    files = [path for path in (tmp_path / "root").rglob("*") if path.is_file()]
    assert not [path for path in files if TOKEN.encode() in path.read_bytes()]


def test_server_fingerprint_repeats_only_for_named_model(server, tmp_path):
    (tmp_path / "token").write_text(TOKEN)
    data = {"set": {"episodes": f"{DATA}/habitat/episodes.json.gz", "scenes": f"{DATA}/habitat/scenes"}}
    simulators = {}

    def count_fingerprints(**settings):
        stage = {"kind": "eval", "episodes": "set", "policy": server.url, "max_steps": 4}
        stage["policy_settings"] = {"token_file": str(tmp_path / "token"), **settings}
        recipe = Recipe(data=data, simulator={"backend": "builtin"}, stages={"eval": stage})
        context = RunContext(recipe, tmp_path, simulators=simulators)
        jobs = [EvalJob.from_stage(context, "eval", recipe.stages["eval"]) for _ in range(2)]
        return len({get_fingerprint(collect_fingerprint_inputs(job)) for job in jobs})

    assert (count_fingerprints(), count_fingerprints(model="first")) == (2, 1)


@pytest.mark.parametrize(
    ("path", "arguments", "token", "message"),
    [
        ("", ["max_steps=4"], "another-token-than-that", "token is missing or wrong"),
        ("/eval_vln", [], "another-token-than-that", "token is missing or wrong"),
        ("", ["max_steps=13"], TOKEN, "after 12 actions"),
        ("", ["max_steps=4", "embodiment.turn=30"], TOKEN, "contradicts"),
        ("/eval_vln", ["embodiment.turn=30"], TOKEN, "15 degrees"),
        ("", ["model.window=2"], TOKEN, "apply to a checkpoint"),
        (f"/?token={TOKEN}", [], TOKEN, "PROSPECT_TOKEN"),
    ],
)
def test_unusable_server_is_rejected_before_any_output(
    command, server, tmp_path, monkeypatch, capsys, path, arguments, token, message
):
    monkeypatch.setenv("PROSPECT_TOKEN", token)
    error = get_cli_error(capsys, *command, f"--policy={server.url}{path}", *arguments)
    assert message in error
    assert token not in error
    assert not (tmp_path / "root").exists()


def test_server_fault_fails_stage_instead_of_scoring_stop(command, served_checkpoint, monkeypatch, capsys):
    monkeypatch.setenv("PROSPECT_TOKEN", TOKEN)
    agent = Agent.load(served_checkpoint)
    with run_server(agent) as faulty_server:
        monkeypatch.setattr(agent, "step", lambda *_: 1 / 0)
        assert main([*command, f"--policy={faulty_server.url}", "simulator.backend=builtin"]) == 1
    assert "The server ended the session (fault)" in capsys.readouterr().err
