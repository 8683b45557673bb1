"""Runs recipes through the real runner, with jobs that write a few bytes in place of training a model."""

import contextlib
import json
import logging
from types import SimpleNamespace
from unittest import mock

from infra.storage.files import write_bytes
from pipelines.cli import main
from pipelines.config.recipe import Recipe
from pipelines.core.context import ReusePolicy, RunContext
from pipelines.core.job import Job
from pipelines.core.outputs import locate_output
from pipelines.orchestration.environment import RunEnvironment
from pipelines.orchestration.runner import PipelineRunner

STAGE_LOG = SimpleNamespace(log_metrics=lambda *_: None, log_artifact=None)
TRACKER = SimpleNamespace(track_stage=lambda *_: contextlib.nullcontext(STAGE_LOG))


class TextJob(Job):
    """A `train` stage whose weights are its settings. `on_write(job)` is called halfway through."""

    PRODUCT = "checkpoint"
    SOURCES = ("prospect/actions.py",)
    card = SimpleNamespace(get_fingerprint_fields=dict, model=SimpleNamespace(list_plugin_modules=list))

    def get_fingerprint_inputs(self):
        name = self.stage.checkpoint
        if name in self.context.recipe.stages:
            return {"checkpoint": self.context.get_output(name, "checkpoint").checksum}
        return {"checkpoint": name and (locate_output(name) / "policy.safetensors").read_bytes().decode()}

    def get_parent_checkpoint(self):
        return None

    def write_output(self, output_directory, pool, progress):
        content = json.dumps([self.name, self.stage.steps, self.get_fingerprint_inputs()]).encode()
        write_bytes(output_directory / "unfinished/snapshot.safetensors", content)
        with progress.show_bar(4, "steps") as update_bar:
            update_bar(2)
            logging.getLogger("pipelines.text").info("writing %s with %d steps", self.name, self.stage.steps)
            self.on_write(self)
            update_bar(4)
        for directory in output_directory, output_directory / "best":
            write_bytes(directory / "policy.safetensors", content)
        return {"steps": self.stage.steps}

    def format_summary(self, result):
        return f"{result['steps']} steps"


def build_context(root, stages, on_write=lambda job: None, only=None, stale=None):
    """`stages` maps each name to its steps, or to its steps and its checkpoint."""
    fields = {}
    for name, value in stages.items():
        steps, checkpoint = value if isinstance(value, tuple) else (value, None)
        fields[name] = {"kind": "train", "trajectories": ["unused"], "steps": steps}
        fields[name] |= {"checkpoint": str(checkpoint)} if checkpoint else {}
    context = RunContext(Recipe(stages=fields), root, only, ReusePolicy(stale))
    for name, stage in context.recipe.stages.items():
        context.jobs[name] = TextJob.from_stage(context, name, stage)
        context.jobs[name].on_write = on_write
    return context


@contextlib.contextmanager
def use_no_services():
    with (
        mock.patch.object(RunEnvironment, "nodes", [{"CPU": 2.0}]),
        mock.patch.object(RunEnvironment, "tracker", TRACKER),
    ):
        yield


def run_stages(root, stages, **options):
    """Run `stages` as for `build_context`, and return their output directories by name."""
    context = build_context(root, stages, **options)
    with use_no_services():
        PipelineRunner(context).run_recipe()
    return {name: output.directory for name, output in context.outputs.items()}


def build_chain(first=1, second=1):
    return {"first": first, "second": (second, "first")}


def raise_in_stage(name, error):
    def raise_error(job):
        if job.name == name:
            raise error

    return raise_error


def run_json_command(capsys, *arguments):
    capsys.readouterr()
    assert main([*map(str, arguments), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def run_text_command(capsys, *arguments):
    capsys.readouterr()
    assert main(list(map(str, arguments))) == 0
    return capsys.readouterr().out


def convert_to_0_5_0(root):
    """Remove what release 0.5.0 did not write."""
    (root / "status.json").unlink()
    for path in root.glob("*/*/.in-progress"):
        path.write_bytes(b"")
    for path in root.glob("*/*/manifest.json"):
        manifest = json.loads(path.read_text())
        for name in manifest.pop("other_files"):
            (path.parent / name).unlink()
            (path.parent / name).parent.rmdir()
        del manifest["finished_at"], manifest["inputs"], manifest["source_files"]
        path.write_text(json.dumps(manifest))
