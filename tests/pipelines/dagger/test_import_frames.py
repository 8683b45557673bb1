"""The server, `import` and `questions` decode an image alike, and frames are ordered by their numbers."""

import os
import shutil

import av
import numpy as np
import pytest
from fastapi import HTTPException
from PIL import ExifTags, Image

from pipelines.config.recipe import Recipe
from pipelines.core.context import RunContext
from pipelines.core.outputs import Manifest
from pipelines.core.reuse import get_fingerprint
from pipelines.dagger.source_frames import SAMPLE_FRAME_COUNT, sample_frames
from pipelines.data.frame_names import sort_frame_names
from pipelines.data.frames import decode_frames
from pipelines.serve.images import read_upload
from pipelines.vqa.job import QuestionsJob
from pipelines.vqa.media import read_frames
from prospect.embodiment import Camera
from prospect.errors import InputError
from prospect.files import hash_file
from tests.pipelines.dagger.import_helpers import CASES, create_job, run_import
from tests.pipelines.miniature_data import build_chat_row, write_json

CAMERA = Camera(width=64, height=48)
UPRIGHT = np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [250, 250, 0]]]).repeat(24, 0).repeat(32, 1)
STORED_PIXELS = {
    1: UPRIGHT,
    2: UPRIGHT[:, ::-1],
    3: UPRIGHT[::-1, ::-1],
    4: UPRIGHT[::-1],
    5: UPRIGHT.swapaxes(0, 1),
    6: np.rot90(UPRIGHT),
    7: UPRIGHT[::-1, ::-1].swapaxes(0, 1),
    8: np.rot90(UPRIGHT, -1),
}
"""For each EXIF orientation, the stored pixels that are displayed as `UPRIGHT`."""
LEGACY_INPUT_KEYS = {"version", "name", "annotations", "frames", "rendered"}


def assert_upright(frame):
    assert abs(frame[12::24, 16::32].astype(int) - UPRIGHT[12::24, 16::32]).max() < 12


def save_oriented(path, orientation):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    Image.fromarray(STORED_PIXELS[orientation]).save(path, exif=exif)


def write_trajectory(directory, names):
    """Write one trajectory of upright frames, and return their paths."""
    actions = [-1] + [1] * (len(names) - 1)
    write_json(
        directory / "annotations.json", [{"id": 1, "video": "v", "instruction": "Go.", "actions": actions}]
    )
    (directory / "v/rgb").mkdir(parents=True)
    paths = [directory / "v/rgb" / name for name in names]
    for path in paths:
        Image.fromarray(UPRIGHT).save(path)
    return paths


def write_oriented_video(path, pixels, degrees, hflip):
    with av.open(path, "w") as video:
        stream = video.add_stream("mpeg4", rate=10, height=pixels.shape[0], width=pixels.shape[1])
        stream.set_display_rotation(degrees, hflip=hflip)
        video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels))))
        video.mux(stream.encode(None))


def get_question_inputs(directory, clip_name, answer="That."):
    write_json(directory / "questions.json", [build_chat_row(clip_name, "What?", answer)])
    stage = {"kind": "questions", "annotations": str(directory / "questions.json"), "media": str(directory)}
    context = RunContext(Recipe(stages={"qa": stage}), directory / "root")
    job = QuestionsJob.from_stage(context, "qa", context.recipe.stages["qa"])
    if context.problems:
        raise context.problems[0]
    return job.get_fingerprint_inputs()


@pytest.mark.parametrize("case", ["exif180", "exif90"])
def test_import_exif_case_matches_server(tmp_path, case):
    (row,) = run_import(CASES / "frames" / case, tmp_path)
    source = min((CASES / "frames" / case).rglob("*.jpg"))
    rotation_count = {"exif180": 2, "exif90": -1}[case]
    assert np.array_equal(row.frames[0], np.rot90(np.asarray(Image.open(source)), rotation_count))
    assert np.array_equal(row.frames[0], read_upload(source.read_bytes(), CAMERA, 2**20))


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("orientation", STORED_PIXELS)
def test_all_readers_apply_orientation(tmp_path, orientation, suffix):
    (path,) = write_trajectory(tmp_path, [f"0.{suffix}"])
    save_oriented(path, orientation)
    (row,) = run_import(tmp_path, tmp_path / "root")
    assert_upright(row.frames[0])
    assert np.array_equal(row.frames[0], read_upload(path.read_bytes(), CAMERA, 2**20))
    assert_upright(decode_frames(read_frames(path, 1, CAMERA))[0])
    assert (row.images[0] == path.read_bytes()) == (orientation == 1)
    input_keys = create_job(tmp_path, tmp_path / "root").get_fingerprint_inputs().keys()
    assert (input_keys == LEGACY_INPUT_KEYS) == (orientation == 1)


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [("RGBA", "png"), ("P", "png"), ("LA", "png"), ("1", "png"), ("CMYK", "jpg"), ("L", "jpg")],
)
def test_import_colour_mode_matches_server(tmp_path, mode, suffix):
    (path,) = write_trajectory(tmp_path, [f"0.{suffix}"])
    Image.fromarray(UPRIGHT).convert(mode, dither=Image.Dither.NONE).save(path)
    (row,) = run_import(tmp_path, tmp_path / "root")
    assert np.array_equal(row.frames[0], read_upload(path.read_bytes(), CAMERA, 2**20))
    if mode in ("RGBA", "P", "CMYK"):
        assert_upright(row.frames[0])


def test_import_grey16_case_is_rejected(tmp_path):
    with pytest.raises(InputError, match=r"grey16/rgb/0\.png is 16-bit"):
        create_job(CASES / "frames/grey16", tmp_path)


@pytest.mark.parametrize(("mode", "file_format"), [("I;16", "png"), ("I", "tiff"), ("F", "tiff")])
def test_all_readers_reject_deep_grey(tmp_path, mode, file_format):
    path = write_trajectory(tmp_path, ["0.png", "1.png"])[1]
    Image.new(mode, (64, 48), 3000).save(path, file_format)
    with pytest.raises(InputError, match=r"1\.png is 16-bit or 32-bit grey"):
        create_job(tmp_path, tmp_path / "root")
    with pytest.raises(HTTPException, match="400"):
        read_upload(path.read_bytes(), CAMERA, 2**20)
    assert read_frames(path, 1, CAMERA) == []
    assert "decoder" in get_question_inputs(tmp_path, "v/rgb/1.png")


@pytest.mark.parametrize("suffix", ["jpg", "png"])
@pytest.mark.parametrize("fraction", [0, 0.3, 0.8])
def test_import_truncated_frame_is_rejected_before_work(tmp_path, suffix, fraction):
    path = write_trajectory(tmp_path, [f"0.{suffix}", f"1.{suffix}"])[1]
    os.truncate(path, int(fraction * path.stat().st_size))
    with pytest.raises(InputError, match=rf"1\.{suffix} is not a complete image"):
        create_job(tmp_path, tmp_path / "root")


def test_import_stamps_case_is_in_numeric_order(tmp_path):
    directory = CASES / "frames/stamps"
    (row,) = run_import(directory, tmp_path)
    assert row.frames.mean((1, 2, 3)).round().tolist() == [153, 120]
    inputs = create_job(directory, tmp_path).get_fingerprint_inputs()
    assert inputs["annotations"] != hash_file(directory / "annotations.json")


@pytest.mark.parametrize(
    "stems",
    [
        ["2", "10", "100"],
        ["9.95", "10", "10.05", "10.1", "10.25", "10.5", "11.0"],
        ["cam0_1.5_rgb", "cam0_1.75_rgb", "cam0_1.8_rgb"],
        ["12.30.05.25", "12.30.05.5", "12.30.06.125"],
        ["7.050", "7.100", "10.000"],
        ["run1.1", "run1.2", "run1.10", "run1.11"],
        ["1700000000.33333330", "1700000000.133333333", "1700000001.5000"],
        ["a", "b"],
    ],
    ids=["integers", "seconds", "affixes", "clock", "fixed width", "counter", "nanoseconds", "letters"],
)
def test_sort_frame_names_orders_numerically(stems):
    expected = [f"{stem}.jpg" for stem in stems]
    assert sort_frame_names(reversed(expected)) == expected


def test_import_ignores_stray_files(tmp_path):
    paths = write_trajectory(tmp_path, ["0.png", "1.png"])
    for name in "preview.jpg", "map.png", "._0.png", "Thumbs.db":
        paths[0].with_name(name).write_bytes(b"stray")
    assert run_import(tmp_path, tmp_path / "root")[0].images == [path.read_bytes() for path in paths]


def test_import_fixed_width_timestamps_keep_fingerprint(tmp_path):
    write_trajectory(tmp_path, ["1.050.jpg", "1.100.jpg"])
    inputs = create_job(tmp_path, tmp_path / "root").get_fingerprint_inputs()
    assert inputs.keys() == LEGACY_INPUT_KEYS
    assert inputs["annotations"] == hash_file(tmp_path / "annotations.json")


@pytest.mark.integration
@pytest.mark.parametrize("orientation", [1, 3])
def test_legacy_output_is_reused_only_if_no_unsampled_frame_is_rotated(tmp_path, monkeypatch, orientation):
    monkeypatch.setenv("PROSPECT_SCRATCH", str(tmp_path / "scratch"))
    root = tmp_path / "root"
    paths = write_trajectory(tmp_path, [f"{index}.jpg" for index in range(5 * SAMPLE_FRAME_COUNT)])
    sampled_files = sample_frames(create_job(tmp_path, root)._entries)
    save_oriented(next(path for path in paths[::4] if str(path) not in sampled_files), orientation)
    legacy_inputs = create_job(tmp_path, root).get_fingerprint_inputs()
    assert legacy_inputs.keys() == LEGACY_INPUT_KEYS
    fingerprint = get_fingerprint(create_job(tmp_path, root).stage.get_fingerprint_fields() | legacy_inputs)
    manifest = Manifest(
        product="trajectories",
        fingerprint=fingerprint,
        source=None,
        made_from=legacy_inputs,
        files={},
        result={},
        seconds=1,
    )
    write_json(root / "mine" / fingerprint / "manifest.json", manifest.model_dump())
    for _ in range(2):  # The second answer is cached.
        assert (create_job(tmp_path, root).get_fingerprint_inputs() == legacy_inputs) == (orientation == 1)


@pytest.mark.parametrize("hflip", [False, True])
@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
def test_question_video_applies_display_matrix(tmp_path, degrees, hflip):
    stored_pixels = np.rot90(UPRIGHT[:, ::-1] if hflip else UPRIGHT, -degrees // 90)
    write_oriented_video(tmp_path / "clip.mp4", stored_pixels, degrees, hflip)
    assert_upright(decode_frames(read_frames(tmp_path / "clip.mp4", 1, CAMERA))[0])
    assert ("decoder" in get_question_inputs(tmp_path, "clip.mp4")) == hflip


def test_question_frame_directory_is_in_numeric_order(tmp_path):
    clip_directory = shutil.copytree(CASES / "frames/stamps/images/stamps/rgb", tmp_path / "clip")
    means = decode_frames(read_frames(clip_directory, 4, CAMERA)).mean((1, 2, 3))
    assert means == pytest.approx([153, 40, 80, 120], abs=1)
    assert "decoder" in get_question_inputs(tmp_path, "clip")


def test_question_video_truncated_after_its_index_is_undecodable(tmp_path):
    path = tmp_path / "clip.mp4"
    with av.open(path, "w", options={"movflags": "faststart"}) as video:
        stream = video.add_stream("mpeg4", rate=10, height=48, width=64)
        noise = np.random.default_rng(0).integers(0, 256, (20, 48, 64, 3), np.uint8)
        for frame in [*map(av.VideoFrame.from_ndarray, noise), None]:
            video.mux(stream.encode(frame))
    assert len(read_frames(path, 4, CAMERA)) == 4
    os.truncate(path, path.stat().st_size // 2)
    assert read_frames(path, 4, CAMERA) == []


def test_question_with_unpaired_surrogate_is_rejected(tmp_path):
    write_trajectory(tmp_path, ["0.jpg"])
    with pytest.raises(InputError, match=r"questions\.json, a text about .*rgb has the unpaired surrogate"):
        get_question_inputs(tmp_path, "v/rgb", answer="Half \ud83d")
