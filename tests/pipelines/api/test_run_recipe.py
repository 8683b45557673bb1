"""Importing the API, and running recipes from a program."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from pipelines.api import InputError, run_recipe
from tests.support import load_json

RECIPE = """
simulator: {backend: builtin}
embodiment: {camera: {width: 32, height: 24}}
resources: {workers: 1}
stages:
  houses: {kind: generate, houses: 1, episodes_per_scene: 2}
  demonstrations: {kind: demonstrations, episodes: houses, simulators: 1}
"""


def run_script(source, directory):
    """Run `source` without the defaults that this process has exported, and return its JSON output."""
    prefixes = "RAY_", "MLFLOW_", "HF_HUB_DISABLE_TELEMETRY"
    variables = {name: value for name, value in os.environ.items() if not name.startswith(prefixes)}
    (directory / "script.py").write_text(source)
    command = [sys.executable, "script.py"]
    process = subprocess.run(command, cwd=directory, env=variables, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_import_loads_no_slow_library(tmp_path):
    modules = run_script("import json, sys, pipelines.api; print(json.dumps(list(sys.modules)))", tmp_path)
    slow_libraries = {"torch", "ray", "mlflow", "pyarrow", "pandas", "gymnasium", "numpy", "huggingface_hub"}
    assert not slow_libraries.intersection(modules)


@pytest.mark.integration
def test_import_after_ray_and_hub_client_applies_safe_defaults(tmp_path):
    source = """
import json, ray
from huggingface_hub import constants
from ray._private import auto_init_hook, ray_constants

def get_switches():
    return [
        not constants.HF_HUB_DISABLE_TELEMETRY,
        auto_init_hook.enable_auto_connect,
        ray_constants.ENABLE_RAY_CLUSTER,
        ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV,
    ]

switches_before = get_switches()
import pipelines.api
print(json.dumps([switches_before, get_switches()]))
"""
    switches_before, switches_after = run_script(source, tmp_path)
    assert all(switches_before[1:])
    assert not any(switches_after)


@pytest.mark.long
def test_script_runs_two_recipes_on_one_loopback_ray(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    source = """
import json, ray
from pipelines.api import run_recipe

summaries = [run_recipe("recipe.yaml", f"root{seed}", {"seed": seed}) for seed in range(2)]
print(json.dumps([summaries, [node["NodeManagerAddress"] for node in ray.nodes()]]))
"""
    summaries, addresses = run_script(source, tmp_path)
    assert summaries == [load_json(tmp_path / f"root{seed}/summary.json") for seed in range(2)]
    assert addresses == ["127.0.0.1"]


@pytest.mark.integration
def test_run_recipe_reuses_outputs_for_both_forms_of_overrides(tmp_path, in_process_workers):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    overrides = {"seed": np.int64(3), "embodiment.step": 2e-1, "data_root": tmp_path / "é #1"}
    summary = run_recipe(tmp_path / "recipe.yaml", tmp_path / "root", overrides, only="houses")
    manifest_path = Path(summary["outputs"]["houses"], "manifest.json")
    modification_time = manifest_path.stat().st_mtime_ns
    assert load_json(manifest_path)["recipe"]["data_root"] == str(tmp_path / "é #1")

    summary = run_recipe(str(tmp_path / "recipe.yaml"), tmp_path / "root", ["seed=3", "embodiment.step=0.2"])
    assert summary == load_json(tmp_path / "root/summary.json")
    assert Path(summary["outputs"]["houses"]) == manifest_path.parent
    assert manifest_path.stat().st_mtime_ns == modification_time


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"overrides": {"sed": 1}}, "Did you mean 'seed'"),
        ({"overrides": {"seed": {1}}}, "has a set"),
        ({"variants": "missing"}, "'missing'"),
        ({"stale": "yes"}, "`stale` must be"),
        ({"remake": "trian1"}, "Did you mean 'train1'"),
    ],
)
def test_run_recipe_rejects_invalid_arguments_before_writing(tmp_path, arguments, expected_message):
    with pytest.raises(InputError, match=expected_message):
        run_recipe("smoke", tmp_path / "root", **arguments)
    assert not (tmp_path / "root").exists()
