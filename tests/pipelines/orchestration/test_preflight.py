"""`plan`, `run` and `doctor` on machines whose GPUs the workers could not use.

NVML and Ray report GPUs here, while torch and EGL find none, as with a wrong torch and a compute-only driver.
"""

import json
import os
import subprocess
import sys

import pytest
import torch

from navigation.simulators.simulator import MESA_VENDOR_FILE
from pipelines.orchestration.cuda import (
    NvidiaDriver,
    explain_unavailable_cuda,
    list_gpu_ids,
    supports_capability,
)

NVML_SOURCE = """
#include <string.h>
int nvmlInit_v2(void) { return 0; }
int nvmlShutdown(void) { return 0; }
int nvmlSystemGetDriverVersion(char *version, unsigned size) { strncpy(version, "550.54", size); return 0; }
int nvmlSystemGetCudaDriverVersion(int *version) { *version = 12040; return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 2; return 0; }
"""


@pytest.fixture
def run_with_unusable_gpus(tmp_path):
    if torch.cuda.is_available():
        pytest.skip("torch can use this machine's GPU")
    compiler = ["cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "libnvidia-ml.so.1"]
    subprocess.run(compiler, input=NVML_SOURCE, text=True, check=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": str(tmp_path),
        "CUDA_VISIBLE_DEVICES": "0,1",
        "__EGL_VENDOR_LIBRARY_FILENAMES": str(MESA_VENDOR_FILE),
    }

    def run_command(*arguments):
        command = [sys.executable, "-m", "pipelines", *arguments, f"--out={tmp_path}/root", "--json"]
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run_command


@pytest.mark.integration
def test_plan_reports_cuda_and_gpu_rendering_once_each(run_with_unusable_gpus):
    result = run_with_unusable_gpus("plan", "smoke", "resources.gpus=1")
    rendering, cuda = json.loads(result.stdout)["problems"]
    assert "compute-only driver" in rendering
    assert "mesa" not in rendering.lower()
    assert "Install a torch build for CUDA 12" in cuda


@pytest.mark.integration
def test_run_is_rejected_before_writing_and_device_cpu_leaves_only_cuda(run_with_unusable_gpus, tmp_path):
    result = run_with_unusable_gpus("run", "smoke", "resources.gpus=1", "simulator.device=cpu")
    assert result.returncode == 2
    assert "Install a torch build for CUDA 12" in result.stderr
    assert "EGL" not in result.stderr
    assert not (tmp_path / "root").exists()


@pytest.mark.integration
def test_plan_ignores_gpus_that_workers_do_not_request(run_with_unusable_gpus):
    assert json.loads(run_with_unusable_gpus("plan", "smoke", "resources.gpus=0").stdout)["problems"] == []


@pytest.mark.parametrize(("device", "expected_faults"), [("auto", ["gpu", "gl"]), ("cpu", ["gpu"])])
@pytest.mark.integration
def test_doctor_does_not_accept_software_as_gpu_rendering(run_with_unusable_gpus, device, expected_faults):
    checks = json.loads(run_with_unusable_gpus("doctor", f"--simulator-device={device}").stdout)["checks"]
    assert [name for name, check in checks.items() if not check["ok"]] == expected_faults
    assert ("llvmpipe" if device == "cpu" else "libEGL_nvidia") in checks["gl"]["text"]


@pytest.mark.parametrize(
    ("torch_cuda", "driver", "expected"),
    [
        ("13.0", NvidiaDriver("550.54", 12, 8), "Install a torch build for CUDA 12, or driver 580 or later"),
        ("14.0", NvidiaDriver("580.65", 13, 8), "Install a torch build for CUDA 13, or a newer driver"),
        (None, NvidiaDriver("580.65", 13, 8), "built without CUDA"),
        ("12.6", NvidiaDriver("580.65", 13, 8), "Check CUDA_VISIBLE_DEVICES"),
        ("13.0", None, "No NVIDIA driver is loaded"),
    ],
)
def test_explain_unavailable_cuda_names_the_fix(torch_cuda, driver, expected):
    assert expected in explain_unavailable_cuda("2.13.0", torch_cuda, driver)


def test_supports_capability_follows_binary_and_ptx_compatibility():
    cuda_12 = ["sm_70", "sm_86", "sm_90a"]
    cuda_13 = ["sm_75", "sm_90", "sm_100", "sm_120", "compute_120"]
    capabilities = [(7, 0), (8, 0), (8, 9), (9, 0), (10, 3), (13, 0)]
    assert [capability for capability in capabilities if supports_capability(cuda_12, *capability)] == [
        (7, 0),
        (8, 9),
        (9, 0),
    ]
    assert [capability for capability in capabilities if supports_capability(cuda_13, *capability)] == [
        (9, 0),
        (10, 3),
        (13, 0),
    ]


@pytest.mark.parametrize(
    ("visible_devices", "expected"), [(None, ["0", "1"]), ("5,3,1", ["5", "3"]), ("", []), ("-1", [])]
)
def test_list_gpu_ids_respects_visible_devices(monkeypatch, visible_devices, expected):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible_devices is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    assert list_gpu_ids(2) == expected
