import os

import pytest

from infra.garbage_collection import raise_gc_threshold  # Importing `infra` turns telemetry off.


def pytest_configure(config):
    raise_gc_threshold()
    for name in "RAY_ADDRESS", "MLFLOW_TRACKING_URI":  # Tests never use the developer's own services.
        if name in os.environ:
            raise RuntimeError(f"Unset {name} to run the tests.")
    if hasattr(config, "workerinput"):  # Each of xdist's processes gets one core.
        os.environ.setdefault("OMP_NUM_THREADS", "1")
        os.environ.setdefault("RAY_worker_niceness", "0")  # Or the other process starves Ray's workers.


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Send all users of the `smoke` run to one xdist process, and each other file to one process."""
    for item in items:
        group = "smoke" if "smoke" in item.fixturenames else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=lambda item: "smoke" not in item.fixturenames)  # The longest group starts first.
