"""What each rank downloads when training resumes from S3."""

import os

import pytest

from benchmarks.ranks import run_on_ranks
from infra.storage.s3 import get_s3_client
from pipelines.core.outputs import hash_files
from tests.cluster.services import CONFLICTING_AWS_PREFIXES
from tests.model import tiny
from tests.pipelines.train.synthetic_spec import build_spec, build_trainer, write_snapshot

pytestmark = pytest.mark.integration


def resume_from_s3(spec, prefix, variables, zero_stage):
    """Return the bytes that this rank downloaded, and the total size of the snapshot."""
    for name in [name for name in os.environ if name.startswith(CONFLICTING_AWS_PREFIXES)]:
        del os.environ[name]
    os.environ.update(variables)
    trainer = build_trainer(spec, zero=1)
    resumed = build_trainer(spec, zero=zero_stage)
    list(trainer.iterate_updates())
    snapshot = write_snapshot(trainer, prefix)
    response_sizes = []
    get_s3_client().meta.events.register(
        "after-call.s3.GetObject", lambda parsed, **_: response_sizes.append(parsed["ContentLength"])
    )
    resumed.restore_snapshot(snapshot)
    trainer.export_checkpoint(spec.output_directory / "expected")
    resumed.export_checkpoint(spec.output_directory / "actual")
    return sum(response_sizes), sum((snapshot.directory / name).stat().st_size for name in snapshot.checksums)


@pytest.mark.parametrize(("zero_stage", "max_fraction"), [(1, 0.35), (3, 0.8)])
def test_resume_downloads_one_file_and_needed_ranges(s3, prefix, tmp_path, zero_stage, max_fraction):
    """Each of three ranks verifies a third. In another ZeRO stage, its partition spans all files."""
    config = tiny.build_config().copy_with_overrides({"backbone": {"language": {"vocab_size": 2**15}}})
    spec = build_spec(tmp_path, config, steps=1)
    scratch = tmp_path / "scratch"
    variables = s3.variables | {"PROSPECT_SCRATCH": str(scratch)}
    for downloaded_bytes, total_bytes in run_on_ranks(3, resume_from_s3, spec, prefix, variables, zero_stage):
        assert 0.3 < downloaded_bytes / total_bytes < max_fraction
    assert hash_files(tmp_path / "actual") == hash_files(tmp_path / "expected")
    assert not list(scratch.rglob("*.safetensors"))
