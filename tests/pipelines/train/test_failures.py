"""Which worker exceptions end a stage, and which restart it."""

import errno
import os

import pytest
import torch
from ray.exceptions import RayActorError
from torch import distributed

from pipelines.train.failures import translate_repeatable_errors
from prospect.errors import ProspectError, StorageError


@pytest.mark.parametrize(
    ("fail", "expected_text"),
    [
        (lambda: {}["progress"], "KeyError"),
        (lambda: torch.ones(2) + torch.ones(3), "The size of tensor"),
        (lambda: os.listdir("/no/such/labels"), "No such file"),  # noqa: PTH208
    ],
)
def test_translate_repeatable_errors_bug_names_type_and_line(fail, expected_text, caplog):
    with (
        pytest.raises(ProspectError, match=r"test_failures\.py:\d+") as caught,
        translate_repeatable_errors(),
    ):
        fail()
    assert expected_text in str(caught.value)
    assert "Traceback" in caplog.text


def test_translate_repeatable_errors_device_side_assert_is_repeatable():
    with pytest.raises(ProspectError), translate_repeatable_errors():
        raise RuntimeError("CUDA error: device-side assert triggered")


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("[../third_party/gloo/gloo/transport/tcp/pair.cc:534] Connection closed by peer"),
        RuntimeError("CUDA error: uncorrectable ECC error encountered"),
        distributed.DistNetworkError("Failed to recv, got 0 bytes."),
        OSError(errno.ESTALE, "Stale file handle"),
        TimeoutError(),
        RayActorError(),
        StorageError("S3 failed."),
    ],
    ids=lambda error: type(error).__name__,
)
def test_translate_repeatable_errors_transient_or_translated_error_propagates(error):
    with pytest.raises(type(error)) as caught, translate_repeatable_errors():
        raise error
    assert caught.value is error


def test_translate_repeatable_errors_wrapped_outage_propagates():
    with pytest.raises(ValueError, match="labels"), translate_repeatable_errors():
        raise ValueError("Cannot read the labels.") from ConnectionResetError()
