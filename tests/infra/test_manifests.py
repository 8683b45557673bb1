"""The examples in `infra/` against the `paper` recipe that they run."""

import re

import yaml

from infra.storage.download_cache import DEFAULT_LIMIT_GB
from pipelines.config.loader import load_recipe
from pipelines.core.source import SOURCE_ROOT

SNAPSHOT_BYTES = 12 * 8.1e9
"""Adam's three float32 values for each trained parameter of `paper`."""


def count_paper_gpus():
    resources = load_recipe("paper").resources
    return resources.workers * resources.gpus


def test_slurm_example_requests_the_gpus_that_paper_uses():
    script = (SOURCE_ROOT / "infra/slurm.sh").read_text()
    example = re.search(r"sbatch --nodes=(\d+) --gpus-per-node=(\d+) .* paper ", script)
    assert int(example[1]) * int(example[2]) == count_paper_gpus()


def test_rayjob_worker_has_paper_gpus_and_disk_for_a_resume():
    cluster = yaml.safe_load((SOURCE_ROOT / "infra/rayjob.yaml").read_text())["spec"]["rayClusterSpec"]
    (group,) = cluster["workerGroupSpecs"]
    limits = group["template"]["spec"]["containers"][0]["resources"]["limits"]
    assert group["replicas"] * limits["nvidia.com/gpu"] == count_paper_gpus()
    disk_bytes = int(limits["ephemeral-storage"].removesuffix("Gi")) * 2**30
    assert disk_bytes > 2 * SNAPSHOT_BYTES + DEFAULT_LIMIT_GB * 1e9
