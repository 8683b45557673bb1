"""Paths and small builders that tests share."""

import gzip
import json
import os
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from navigation.simulators import SimulatorSettings
from prospect.actions import Action

DATA = Path(__file__).parent / "data"
STOP, FORWARD, LEFT, RIGHT = Action


def get_public_path(name):
    """Return the path of the third-party data file `name`, or skip the test if it is missing."""
    path = Path(__file__).parents[2] / "shared" / "public" / name
    if not path.exists():
        pytest.skip(f"{name} is third-party data, and is missing from ../shared/public")
    return path


def build_simulator_settings(backend):
    """Return the settings for `backend`, or skip the test if it is Habitat and that is not installed."""
    python = os.environ.get("PROSPECT_HABITAT_PYTHON")
    if backend == "habitat" and not python:
        pytest.skip("no habitat-sim: set PROSPECT_HABITAT_PYTHON to an interpreter that has it")
    return SimulatorSettings(backend=backend, python=python if backend == "habitat" else None)


def load_json(path):
    """Return the content of the JSON file `path`, which may be gzipped."""
    return json.loads(gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes())


def download_smolvlm():
    """Return SmolVLM's directory, or skip the test. It is 0.5 GB, so it is downloaded only on request."""
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    allow_download = bool(os.environ.get("PROSPECT_TEST_DOWNLOADS"))
    try:
        return snapshot_download(
            name,
            allow_patterns=["*.json", "merges.txt", "model*.safetensors"],
            local_files_only=not allow_download,
        )
    except Exception as error:
        pytest.skip(f"SmolVLM is not cached (PROSPECT_TEST_DOWNLOADS=1 downloads it): {type(error).__name__}")
