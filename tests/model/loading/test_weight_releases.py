"""Released weight files whose feature tensors have the same names and shapes are told apart."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from model.encoders.vggt.files import ENCODERS_BY_CHECKSUM
from model.loading.initialization import resolve_spatial_config
from prospect.errors import InputError
from prospect.files import hash_file
from tests.model.encoders.test_vggt import WEIGHTS, build_vggt_config
from tests.model.released import write_cut3r
from tests.model.tiny import build_config
from tests.support import DATA, load_json

OTHER_ENCODER = {"vggt": "infinite_vggt", "infinite_vggt": "vggt"}


def write_weights(path):
    path.parent.mkdir(exist_ok=True)
    (save_file if path.suffix == ".safetensors" else torch.save)(load_file(WEIGHTS), path)
    return path


@pytest.mark.parametrize("encoder", OTHER_ENCODER)
def test_resolve_spatial_config_identifies_release_by_checksum_despite_path(tmp_path, monkeypatch, encoder):
    path = write_weights(tmp_path / ("checkpoints.pth" if encoder == "vggt" else "model.pt"))
    monkeypatch.setitem(ENCODERS_BY_CHECKSUM, hash_file(path), encoder)  # The released files are 5 GB each.
    assert resolve_spatial_config(build_vggt_config(path, encoder)).spatial.checksum == hash_file(path)
    with pytest.raises(InputError, match=f"according to its SHA-256.*model.spatial.encoder={encoder}"):
        resolve_spatial_config(build_vggt_config(path, OTHER_ENCODER[encoder]))


@pytest.mark.parametrize(
    ("name", "encoder"),
    [
        ("model.pt", "vggt"),
        ("VGGT-1B/model.safetensors", "vggt"),
        ("checkpoints.pth", "infinite_vggt"),
        ("StreamVGGT/model.safetensors", "infinite_vggt"),
        ("StreamVGGT-1B.pth", "infinite_vggt"),
    ],
)
def test_resolve_spatial_config_identifies_converted_copy_by_path(tmp_path, name, encoder):
    path = write_weights(tmp_path / name)
    assert resolve_spatial_config(build_vggt_config(path, encoder)).spatial.checksum == hash_file(path)
    swapped = build_vggt_config(path, OTHER_ENCODER[encoder])
    with pytest.raises(InputError, match=f"according to its path.*checksum={hash_file(path)}"):
        resolve_spatial_config(swapped)
    pinned = swapped.copy_with_overrides({"spatial": {"checksum": hash_file(path)}})
    assert resolve_spatial_config(pinned) == pinned


@pytest.mark.parametrize("release", ["224_linear", "512_dpt"])
def test_resolve_spatial_config_default_input_rejects_only_224_pixel_cut3r(tmp_path, release):
    path = tmp_path / "cut3r.pth"
    head_names = [
        name for name in load_json(DATA / f"cut3r/keys_{release}.json") if "downstream_head" in name
    ]
    torch.save({"model": write_cut3r(path) | dict.fromkeys(head_names, torch.ones(1))}, path)
    model = build_config(spatial={"weights": str(path)})
    if release == "224_linear":
        with pytest.raises(InputError, match=r"image_size=224 and model\.spatial\.crop=square"):
            resolve_spatial_config(model)
        model = model.copy_with_overrides({"spatial": {"image_size": 224, "crop": "square"}})
    assert resolve_spatial_config(model).spatial.checksum == hash_file(path)
