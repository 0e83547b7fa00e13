import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from typer.testing import CliRunner

from finitewatch.cli.app import make_app
from tests.rig.tensors import SMALL, every_pattern, expected_counts, random_bits

KEYS = ("nan", "posinf", "neginf", "elements", "abs_max")


def scan(*arguments):
    return CliRunner().invoke(make_app(), ["scan", *map(str, arguments)], catch_exceptions=False)


def scanned(path):
    result = scan(path, "--format", "json")
    assert result.exit_code == 1, result.stderr
    rows = json.loads(result.stdout)["tensors"]
    return {row["tensor"]: tuple(row[key] for key in KEYS) for row in rows}


@pytest.mark.parametrize(
    "save",
    [save_file, torch.save, lambda *a: torch.save(*a, _use_new_zipfile_serialization=False)],
)
def test_pytorchs_formats_agree_with_pytorch(tmp_path, save):
    dtypes = SMALL if save in (save_file, torch.save) else SMALL[-2:]
    tensors = {str(dtype): every_pattern(dtype).clone() for dtype in dtypes}
    tensors |= {
        str(d): random_bits(d).clone() for d in (torch.float32, torch.float64, torch.cfloat)
    }
    tensors |= {"empty": torch.ones(0, 2), "scalar": torch.tensor(math.nan), "int": torch.arange(4)}
    save(tensors, tmp_path / "model.bin")
    assert scanned(tmp_path / "model.bin") == {n: expected_counts(t) for n, t in tensors.items()}


def test_numpys_formats_and_nested_checkpoints(tmp_path):
    tensor = random_bits(torch.float32)
    array, expected = np.asfortranarray(tensor.numpy().astype(">f4")), expected_counts(tensor)
    np.save(tmp_path / "a.npy", array)
    np.savez_compressed(tmp_path / "a.npz", w=array, labels=np.array(["x"]))
    torch.save({"epoch": 3, "state": {0: [tensor]}}, tmp_path / "a.pt")
    found = [scanned(tmp_path / f"a.{suffix}") for suffix in ("npy", "npz", "pt")]
    assert found == [{"": expected}, {"w": expected}, {"state.0.0": expected}]


def test_the_table_lists_invalid_tensors_and_the_exit_code_tells(tmp_path):
    np.savez(tmp_path / "bad.npz", fine=np.ones(2), broken=np.array([[1, -np.inf]]))
    np.save(tmp_path / "good.npy", np.ones(2))
    bad, good = scan(tmp_path / "bad.npz"), scan(tmp_path / "good.npy")
    assert (bad.exit_code, good.exit_code) == (1, 0)
    assert "[0, 1] -Inf" in bad.stdout
    assert "fine" not in bad.stdout


class RunsCode:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_a_bad_file_is_named_and_never_run_and_the_others_are_still_scanned(tmp_path):
    tensors, marker = {"w": torch.full((999,), math.nan)}, tmp_path / "ran"
    save_file(tensors, tmp_path / "cut.safetensors")
    torch.save(tensors, tmp_path / "cut.pt")
    np.save(tmp_path / "cut.npy", tensors["w"])
    np.savez(tmp_path / "cut.npz", **tensors)
    for path in tmp_path.glob("cut.*"):
        path.write_bytes(path.read_bytes()[:-900])
    torch.save(RunsCode(marker), tmp_path / "code.pt")
    np.save(tmp_path / "code.npy", np.array([RunsCode(marker)]))
    (tmp_path / "empty.npy").touch()
    bad = [*tmp_path.iterdir(), tmp_path / "missing.pt"]
    np.save(tmp_path / "whole.npy", tensors["w"])
    result = scan(*bad, tmp_path / "whole.npy")
    assert (result.exit_code, marker.exists()) == (2, False)
    assert all(f"error: {path}: " in result.stderr for path in bad)
    assert "1 of 1 tensors hold NaN or Inf" in result.stderr


def test_a_header_that_is_no_python_is_damage_and_not_a_finding(tmp_path):
    np.save(tmp_path / "x.npy", np.ones(3))
    (tmp_path / "x.npy").write_bytes((tmp_path / "x.npy").read_bytes().replace(b"}", b"("))
    result = CliRunner().invoke(make_app(), ["scan", str(tmp_path / "x.npy")])
    assert (result.exit_code, "damaged" in result.stderr) == (2, True)
