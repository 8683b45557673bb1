"""Input files with harmless irregularities are read, and corrupt ones are rejected."""

import gzip
import json
import shutil

import pytest

from pipelines.cli import main
from pipelines.config.loader import load_recipe
from prospect.errors import InputError
from tests.support import DATA, load_json

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
RESULT_ROW = {
    "scene_id": "a",
    "success": 1,
    "spl": 0.5,
    "os": 1,
    "ne": 2e-5,
    "steps": 9,
    "episode_instruction": "Là",
}
MMC4_DOCUMENT = {"text_list": ["Ça."], "image_info": [{"image_name": "a.jpg", "matched_text_index": 0}]}
FILES = {
    "episodes.json": ("inspect", [load_json(DATA / "habitat/episodes.json.gz")]),
    "annotations.json": ("inspect", [[{"id": 7, "video": "a", "instructions": ["Là"], "actions": [-1, 1]}]]),
    "scanqa.json": ("inspect", [[{"scene_id": "a", "question": "Où?", "answers": ["là"]}]]),
    "mmc4.jsonl": ("inspect", [MMC4_DOCUMENT, MMC4_DOCUMENT]),
    "result.json": ("report", [RESULT_ROW | {"episode_id": 7}, RESULT_ROW | {"episode_id": 8}]),
    "stats_ep.json": ("report", [{"7": {"distance_to_goal": 2e-5, "success": 1, "spl": 0.5}}]),
}


def add_irregularities(value):
    """Convert IDs to strings, and add an unknown key to each record."""
    if isinstance(value, list):
        return list(map(add_irregularities, value))
    if not isinstance(value, dict):
        return value
    record = {
        key: str(item) if key in ("id", "episode_id") else add_irregularities(item)
        for key, item in value.items()
    }
    return record if "7" in record else {"note": "mine"} | record


@pytest.mark.parametrize("name", FILES)
def test_file_with_bom_crlf_and_extra_keys_gives_same_result(name, tmp_path, monkeypatch, capsys):
    command, lines = FILES[name]
    (tmp_path / name).write_text("\n".join(map(json.dumps, lines)))
    (tmp_path / "mes données").mkdir()
    text = "".join(json.dumps(add_irregularities(line), ensure_ascii=False) + "\n" for line in lines)
    (tmp_path / "mes données" / name).write_text(text + "\n", encoding="utf-8-sig", newline="\r\n")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main([command, f"{tmp_path}/{name}", "--json"]) == 0
    assert main([command, f"~/mes données/{name}", "--json"]) == 0
    expected, actual = capsys.readouterr().out.splitlines()
    assert actual == expected


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize(
    ("corrupt", "cause"),
    [
        (lambda text: text[:-3], "is truncated"),
        (lambda text: LFS_POINTER, "is a Git LFS pointer"),
        (lambda text: text.replace("{", '{"k": {}, "k": {}, ', 1), "the key 'k' is given twice"),
        (lambda text: text.replace("}", ', "k": ' + "[" * 10**5, 1), "levels deep"),
    ],
    ids=["truncated", "pointer", "duplicate", "deep"],
)
def test_corrupt_file_is_rejected_with_name_and_cause(name, corrupt, cause, tmp_path, capsys):
    command, lines = FILES[name]
    (tmp_path / name).write_text(corrupt("\n".join(map(json.dumps, lines))))
    assert main([command, str(tmp_path / name)]) == 2
    message = capsys.readouterr().err
    assert name in message
    assert cause in message


@pytest.mark.integration
def test_gzip_with_extreme_compression_ratio_is_rejected(tmp_path, capsys):
    (tmp_path / "a.json.gz").write_bytes(gzip.compress(b" " * 2**24) * 2000)
    assert main(["inspect", str(tmp_path / "a.json.gz")]) == 2
    assert "expands over 300 times" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LFS_POINTER, "Git LFS pointer"),
        ("a: " + "[" * 10**5, "nested over 50 levels"),
        ("a: &a [*a]", "nested over 50 levels"),
        (
            "0: &0 [x]\n" + "".join(f"{n + 1}: &{n + 1} [*{n}, *{n}, *{n}]\n" for n in range(30)),
            "100,000 values",
        ),
    ],
    ids=["pointer", "deep", "circular", "aliases"],
)
@pytest.mark.integration
def test_load_recipe_beyond_parser_limits_is_rejected(tmp_path, text, cause):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(InputError, match=rf"mine\.yaml .*{cause}"):
        load_recipe(str(tmp_path / "mine.yaml"))


@pytest.mark.parametrize("file", ["cut3r.pth", "llava/model.safetensors", "scene_datasets/mp3d/d/d.glb"])
@pytest.mark.integration
def test_plan_reports_lfs_pointer_as_weights_or_scene(lab, tmp_path, capsys, file):
    data, overrides = lab
    shutil.copytree(data, tmp_path / "data")
    (tmp_path / "data" / file).write_text(LFS_POINTER)
    overrides = [text.replace(str(data), f"{tmp_path}/data") for text in overrides]
    assert main(["plan", "paper", *overrides, "--json"]) == 2
    (problem,) = json.loads(capsys.readouterr().out)["problems"]
    assert f"{file} is a Git LFS pointer" in problem
