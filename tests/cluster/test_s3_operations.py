"""`prospect status`, `logs` and `gc` on a root on S3."""

import pytest

from infra.storage import locking
from infra.storage.files import write_bytes
from pipelines.orchestration.collection import collect_garbage
from pipelines.orchestration.logs import read_logs
from pipelines.orchestration.status import get_status
from tests.pipelines.orchestration.text_stages import build_chain, run_stages

pytestmark = pytest.mark.integration


def test_operations_on_s3_read_cached_manifests_and_free_superseded_outputs(s3, prefix):
    old = run_stages(prefix, build_chain(1))
    current = run_stages(prefix, build_chain(2))
    s3.proxy.requests.clear()
    assert get_status(prefix)["state"] == "finished"
    assert not any(request.key.endswith("/manifest.json") for request in s3.proxy.requests)
    assert any("writing second" in line for line in read_logs(prefix, "second")["lines"])
    assert len(collect_garbage(prefix, is_dry_run=False)["freed"]) == 2
    assert not any(directory.exists() for directory in old.values())
    assert run_stages(prefix, build_chain(2), on_write=pytest.fail) == current

    write_bytes(current["first"] / "manifest.json", b"{")  # The cached copy must not hide this.
    assert get_status(prefix)["stages"]["first"]["state"] == "missing"


def test_is_locked_on_s3_is_false_for_old_lease(prefix, monkeypatch):
    assert not locking.is_locked(prefix)
    with locking.lock_output_directory(prefix):
        assert locking.is_locked(prefix)
        monkeypatch.setattr(locking, "LIVE_LEASE_SECONDS", -2)
        assert not locking.is_locked(prefix)
