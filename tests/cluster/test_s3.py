"""Storage, locking and tracking against a real S3 server."""

import functools
import itertools
import json
import math
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from infra.storage import locking
from infra.storage import s3 as s3_module
from infra.storage.files import (
    download_cached,
    list_files,
    publish_directory,
    remove_directory,
    write_atomically,
    write_bytes,
    write_json,
)
from infra.storage.listing_cache import ListingCache
from infra.storage.locking import lock_output_directory
from infra.storage.prefetching import map_io
from infra.storage.sequences import SequenceStore
from infra.tracking.mlflow_store import get_local_tracking_uri
from infra.tracking.tracker import BACKLOG_FILE, Tracker
from pipelines.cli import main
from pipelines.config.loader import load_recipe
from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.outputs import Output
from pipelines.data.frames import hash_file_metadata
from pipelines.orchestration.job_registry import add_jobs
from prospect.errors import InputError, ProspectError, StorageError
from prospect.files import hash_file
from tests.cluster.jobs import Command, get_logged_losses, get_tracked_runs
from tests.cluster.services import wait_until
from tests.pipelines.miniature_data import (
    generate_grey_frames,
    write_frames,
    write_mmc4_shard,
    write_navigation,
    write_questions,
)
from tests.support import DATA

pytestmark = pytest.mark.integration


def test_s3_prefix_behaves_like_directory(prefix, tmp_path):
    def run_file_operations(root):
        with publish_directory(root / "out") as temporary_path:
            (temporary_path / "deep").mkdir()
            for name in "a.json", "b é.bin", "deep/c.json":
                (temporary_path / name).write_text(name)
        write_bytes(root / "outer", b"")
        (root / "out/a.json").rename(root / "out/z.json")
        groups = (
            list_files(root / "out"),
            root.glob("*/*.json"),
            root.rglob("*.json"),
            (root / "out").iterdir(),
        )
        results = [sorted(str(path.relative_to(root)) for path in group) for group in groups]
        results += [
            (path.is_file(), path.is_dir(), path.exists())
            for path in (root / "out", root / "outer", root / "ou")
        ]
        results += [hash_file(root / "out/b é.bin"), hash_file(root / "outer")]
        remove_directory(root / "out")
        return results, [path.name for path in root.iterdir()]

    assert run_file_operations(prefix) == run_file_operations(tmp_path)


def test_sequence_store_reads_rows_with_range_requests(s3, prefix):
    rows = [os.urandom(300_000) for _ in range(6)]
    SequenceStore(prefix).add_sequences(["x"], [("a", {"x": rows})])
    store = SequenceStore(prefix)
    assert store.read("a", "x") == rows
    s3.proxy.requests.clear()
    assert store.read("a", "x", [4, 1]) == [rows[4], rows[1]]
    assert [request.status for request in s3.proxy.requests] == [206, 206]


def test_download_cached_fetches_each_version_once(s3, prefix):
    scene = prefix / "house.glb"
    navmesh = prefix / "house.navmesh"
    write_bytes(scene, b"old")
    write_bytes(navmesh, b"mesh")
    with ThreadPoolExecutor() as threads:
        (copy,) = set(threads.map(lambda _: download_cached(scene, navmesh), range(4)))
    assert (copy.read_bytes(), copy.with_suffix(".navmesh").read_bytes()) == (b"old", b"mesh")
    assert sum(request.method == "GET" for request in s3.proxy.requests) == 2
    old_checksum = hash_file(scene)
    write_bytes(scene, b"new")  # The size and the modification second are unchanged.
    new_copy = download_cached(scene)
    assert new_copy.read_bytes() == b"new"
    assert not new_copy.with_suffix(".navmesh").exists()
    assert hash_file(scene) != old_checksum


@pytest.mark.parametrize("fault", [503, "drop"])
def test_s3_request_in_short_outage_is_retried(s3, prefix, fault):
    faults = itertools.cycle([fault, None])
    s3.proxy.fault = lambda _: next(faults)
    write_bytes(prefix / "file", b"content")
    assert (prefix / "file").read_bytes() == b"content"


@pytest.mark.parametrize("fault", [503, "drop"])
def test_concurrent_s3_requests_in_outage_are_all_retried(s3, prefix, fault):
    write_bytes(prefix / "file", b"content")
    requests = itertools.count()
    s3.proxy.fault = lambda _: fault if next(requests) < 120 else None
    with ThreadPoolExecutor(60) as threads:
        assert set(threads.map(lambda _: (prefix / "file").read_bytes(), range(60))) == {b"content"}


def test_s3_long_outage_raises_and_leaves_file_unchanged(s3, prefix, monkeypatch):
    write_bytes(prefix / "file", b"old")
    with monkeypatch.context() as patch:
        patch.setenv("AWS_MAX_ATTEMPTS", "1")
        patch.setattr(s3_module, "get_s3_client", s3_module.get_s3_client.__wrapped__)
        s3.proxy.fault = lambda _: "drop"
        with pytest.raises(StorageError, match="S3 failed at s3://lab"):
            Output.find_finished(prefix)
        with pytest.raises(StorageError), write_atomically(prefix / "file") as temporary_path:
            temporary_path.write_bytes(bytes(10**5))
    s3.proxy.fault = None
    assert (prefix / "file").read_bytes() == b"old"


def test_inspect_reads_s3_episodes_with_aws_profile(s3, prefix, tmp_path, monkeypatch, capsys):
    write_bytes(prefix / "val.json.gz", (DATA / "habitat/episodes.json.gz").read_bytes())
    names = "AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"
    lines = [f"{name.lower()} = {s3.variables[name]}" for name in names]
    (tmp_path / "config").write_text("\n".join(["[profile lab]", *lines]))
    monkeypatch.setattr(s3_module, "get_s3_client", s3_module.get_s3_client.__wrapped__)
    monkeypatch.setenv(names[1], "not-the-secret")
    assert main(["inspect", str(prefix / "val.json.gz")]) == 1
    assert "not-the-secret" not in capsys.readouterr().err
    for name in names:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    monkeypatch.setenv("AWS_PROFILE", "lab")
    assert main(["inspect", str(prefix / "val.json.gz"), "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["scenes"] == 1


@pytest.fixture
def _short_leases(monkeypatch):
    monkeypatch.setattr(locking, "LEASE_RENEWAL_SECONDS", 0.2)
    monkeypatch.setattr(locking, "LEASE_EXPIRY_SECONDS", 3)


@pytest.mark.usefixtures("_short_leases")
def test_lock_with_expired_lease_is_acquired_by_one_thread(prefix):
    def try_lock(_):
        try:
            with lock_output_directory(prefix):
                time.sleep(2)
        except InputError:
            return False
        return True

    write_bytes(prefix / locking.LOCK_FILE, b"expired owner")
    with ThreadPoolExecutor(4) as threads:
        assert sum(threads.map(try_lock, range(4))) == 1
    assert not prefix.exists()


@pytest.mark.usefixtures("_short_leases")
@pytest.mark.parametrize(
    "sigint_handler", [signal.default_int_handler, signal.SIG_IGN], ids=["foreground", "background"]
)
def test_lock_takeover_interrupts_previous_owner(prefix, request, sigint_handler):
    for number, handler in (signal.SIGINT, sigint_handler), (signal.SIGTERM, signal.default_int_handler):
        request.addfinalizer(functools.partial(signal.signal, number, signal.signal(number, handler)))

    def replace_lock_owner():
        write_bytes(prefix / locking.LOCK_FILE, b"the new owner")
        wait_until(lambda: False, 30)

    with pytest.raises(ProspectError, match="Another run took"), lock_output_directory(prefix):
        replace_lock_owner()
    assert (prefix / locking.LOCK_FILE).read_bytes() == b"the new owner"


def log_stage(root, steps, warnings):
    with (
        Tracker(root, warnings.append) as tracker,
        tracker.track_stage("train1", "a", {"rate": 1}, {}) as stage,
    ):
        for step in steps:
            stage.log_metrics({"loss": step / 2}, step)
        write_json(root / "report.json", [])
        stage.log_artifact(root / "report.json")


def test_tracker_without_server_stores_database_in_root(prefix):
    warnings = []
    log_stage(prefix, [1], warnings)
    log_stage(prefix, [2], warnings)
    uri = get_local_tracking_uri(download_cached(prefix / "mlflow.db").parent)
    assert (get_logged_losses(uri, prefix), warnings) == ({(1, 0.5), (2, 1)}, [])
    assert [path.name for path in (prefix / "mlflow").rglob("*")] == ["report.json"]


def test_tracker_after_outage_sends_backlog(prefix, mlflow, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", mlflow.uri.replace("//", "//user:hunter2@"))
    warnings = []
    log_stage(prefix, [1], warnings)
    mlflow.kill_processes()
    log_stage(prefix, [2], warnings)
    assert "out of reach" in warnings[0]
    assert "hunter2" not in f"{warnings} {(prefix / BACKLOG_FILE).read_bytes()}"
    mlflow.start()
    log_stage(prefix, [3], warnings)
    client, runs = get_tracked_runs(mlflow.uri, prefix)
    assert get_logged_losses(mlflow.uri, prefix) == {(1, 0.5), (2, 1), (3, 1.5)}
    assert [file.path for file in client.list_artifacts(runs["train1"].info.run_id)] == ["report.json"]
    assert (runs["train1"].info.status, (prefix / BACKLOG_FILE).exists()) == ("FINISHED", False)


@pytest.mark.faults
@pytest.mark.parametrize("location", ["local", "s3"])
def test_sequence_store_reads_shard_over_two_gibibytes(prefix, tmp_path, location):
    directory = prefix if location == "s3" else tmp_path
    block = os.urandom(2**25)
    SequenceStore(directory).add_sequences(["x"], [("a", {"x": [bytes([row]) + block for row in range(66)]})])
    store = SequenceStore(directory)
    (shard_file,) = directory.glob("*.parquet")
    assert shard_file.stat().st_size > 2**31
    assert all(store.read("a", "x", [row]) == [bytes([row]) + block] for row in range(66))
    remove_directory(directory)


def test_import_from_s3_matches_import_from_directory(prefix, tmp_path):
    data = tmp_path / "data"
    write_navigation(data)
    write_questions(data)
    for path in data.rglob("*.*"):
        write_bytes(prefix / path.relative_to(data), path.read_bytes())
    stages = {
        name: stage.model_dump(exclude_unset=True)
        for name, stage in load_recipe("paper").stages.items()
        if name in ("r2r", "youtube_videos", "scanqa", "mmc4")
    }
    fields = {"data": {"r2r_train": load_recipe("paper").data["r2r_train"].model_dump()}, "stages": stages}
    (tmp_path / "recipe.yaml").write_text(json.dumps(fields | {"simulator": {"backend": "builtin"}}))

    def run_import(location):
        run = Command("run", tmp_path / "recipe.yaml", f"data_root={location}", f"--out={tmp_path / 'run'}")
        return {name: run.get_output(name) for name in stages}

    local_outputs = run_import(data)
    s3_outputs = run_import(prefix)
    for name in stages:
        assert s3_outputs[name].manifest.files == local_outputs[name].manifest.files
    for location in data, prefix:  # Overwrite one frame.
        scene = location / "co-training_data/ScanNet/posed_images/scene0011_00"
        old_checksum = hash_file_metadata([str(scene)])
        write_bytes(scene / "000.jpg", (scene / "004.jpg").read_bytes())
        assert hash_file_metadata([str(scene)]) != old_checksum


def start_stage(s3, prefix, stage):
    """Check and fingerprint `stage`, as each run does. Return its job and the number of LIST requests."""
    context = RunContext(Recipe(data_root=str(prefix), stages={"stage": stage}), prefix / "run")
    s3.proxy.requests.clear()
    add_jobs(context)
    assert not context.problems
    context.jobs["stage"].get_fingerprint_inputs()
    return context.jobs["stage"], sum(request.key.rstrip("/") == "/lab" for request in s3.proxy.requests)


def write_objects(prefix, names, content=b""):
    list(map_io(lambda name: write_bytes(prefix / name, content), names, prefix))


def test_import_lists_prefix_once_for_all_trajectories(s3, prefix, tmp_path):
    trajectory_count = 130
    frame_count = 8
    write_frames(tmp_path, generate_grey_frames(1))
    frame = (tmp_path / "000.jpg").read_bytes()
    names = [f"images/{n}/rgb/{index}.jpg" for n in range(trajectory_count) for index in range(frame_count)]
    write_objects(prefix, names, frame)
    annotation = {"instructions": "Go.", "actions": [-1] + [1] * (frame_count - 1)}
    annotations = [annotation | {"id": n, "video": f"./images/{n}/"} for n in range(trajectory_count)]
    write_json(prefix / "annotations.json", annotations)
    embodiment = {"turn": 15, "camera": {"width": 64, "height": 48}}
    stage = {"kind": "import", "folder": ".", "embodiment": embodiment}

    job, list_count = start_stage(s3, prefix, stage)
    assert list_count == math.ceil((len(names) + 1) / 1000) == 2
    assert len(job.estimate_size().lengths) == trajectory_count
    write_bytes(prefix / "images/99/rgb/4.jpg", frame + b"\0")
    assert start_stage(s3, prefix, stage)[0].get_fingerprint_inputs() != job.get_fingerprint_inputs()


def test_recursive_listing_cache_matches_directory_listings(prefix):
    names = ["top.jpg", "a/1.jpg", "a/m/2.jpg", "a/z.jpg", "a b/3.jpg"]
    write_objects(prefix, names)
    listing_cache = ListingCache(prefix)
    files = [str(prefix / name) for name in names]
    assert hash_file_metadata(files, listing_cache) == hash_file_metadata(files)
    assert listing_cache.list_names(str(prefix / "a")) == ["1.jpg", "z.jpg"]
    assert listing_cache.list_names(str(prefix / "absent")) == []


@pytest.mark.parametrize(("directory", "directory_count"), [("images", 1), ("images/0", 2)])
def test_mmc4_image_directories_are_listed_once(s3, prefix, tmp_path, directory, directory_count):
    shard = write_mmc4_shard(tmp_path / "docs_shard_0_v3.jsonl", range(20))
    write_bytes(prefix / "docs" / shard.name, shard.read_bytes())
    write_objects(prefix / directory, [f"{number}.jpg" for number in range(15)])
    job, list_count = start_stage(s3, prefix, {"kind": "questions", "annotations": "docs", "media": "images"})
    assert len(job.estimate_size().lengths) == 15
    assert list_count == directory_count + 2  # The listing of `annotations`, and output key of `media`.
