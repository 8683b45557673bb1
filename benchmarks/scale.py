"""Every stage at the demo's size and at ten times that.

Training takes the same number of steps on both, which determine its cost. DAgger and evaluation
therefore use `--checkpoint`, which has had the demo's full training.
"""

import argparse
import json
import tempfile
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.process_monitor import MonitoredCommand
from pipelines.config.loader import load_recipe
from pipelines.core.outputs import locate_output
from prospect.images import encode_image

TRAINING_STEP_COUNT = 300
ACTION_COUNT = 28
"""Number of actions in an imported trajectory."""


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    """Run the benchmark with the command line's options, and return its figures by name."""
    small, large = (_measure_stages(factor, str(locate_output(arguments.checkpoint))) for factor in (1, 10))
    return {name: {key: [small[name][key], large[name][key]] for key in small[name]} for name in small}


def _measure_stages(factor: int, checkpoint: str) -> dict[str, dict[str, float]]:
    demo: dict[str, Any] = load_recipe("demo").model_dump()["stages"]
    houses = demo["houses"]
    stages = dict.fromkeys(["train2", "stage1", "shuffled", "blind"]) | {
        "houses": {"houses": factor * houses["houses"]},
        "unseen": {"houses": factor * demo["unseen"]["houses"]},
        "train1": {"steps": TRAINING_STEP_COUNT},
        "dagger": {"budget": factor * demo["dagger"]["budget"], "checkpoint": checkpoint},
        "stage2": {"checkpoint": checkpoint},
    }
    measured = _run_recipe("demo", f"stages={json.dumps(stages)}")
    with tempfile.TemporaryDirectory() as data_directory:
        recipe = _write_import_recipe(
            Path(data_directory), factor * houses["houses"] * houses["episodes_per_scene"]
        )
        return measured | _run_recipe(recipe)


def _run_recipe(*recipe: object) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as output_directory:
        peaks = MonitoredCommand.run("run", *recipe, f"--out={output_directory}").get_peak_by_stage()
        seconds = json.loads(Path(output_directory, "summary.json").read_bytes())["seconds"]
    return {
        name: {"seconds": stage_seconds, "driver_mb": peaks[name].driver, "worker_mb": peaks[name].worker}
        for name, stage_seconds in seconds.items()
    }


def _write_import_recipe(data_directory: Path, count: int) -> Path:
    """Write `count` trajectories and documents, and return a recipe of the stages that the demo lacks."""
    image = encode_image(np.zeros((48, 64, 3), np.uint8), "jpeg")
    text = "Walk past the sofa, and wait there. " * 4
    annotations = []
    documents = []
    for index in range(count):
        frames_directory = data_directory / str(index) / "rgb"
        frames_directory.mkdir(parents=True)
        (frames_directory / "0.jpg").write_bytes(image + b"%d" % index)
        for step in range(1, ACTION_COUNT):
            (frames_directory / f"{step}.jpg").hardlink_to(frames_directory / "0.jpg")
        annotations.append(
            {
                "id": index,
                "video": str(index),
                "instructions": [text],
                "actions": [-1] + [1] * (ACTION_COUNT - 1),
            }
        )
        image_info = {"image_name": f"{index}/rgb/0.jpg", "matched_text_index": 0}
        documents.append(json.dumps({"text_list": [text] * 4, "image_info": [image_info]}))
    (data_directory / "annotations.json").write_text(json.dumps(annotations))
    (data_directory / "pages.jsonl").write_text("\n".join(documents))
    embodiment = {"turn": 15, "camera": {"width": 64, "height": 48}}
    stages = {
        "import": {"kind": "import", "folder": str(data_directory), "embodiment": embodiment},
        "questions": {"kind": "questions", "annotations": str(data_directory), "media": str(data_directory)},
    }
    recipe = data_directory / "recipe.yaml"
    recipe.write_text(json.dumps({"embodiment": embodiment, "stages": stages}))
    return recipe
