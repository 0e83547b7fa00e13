import math
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from finitewatch.agent.census import on_gpu
from finitewatch.agent.census.formats import FORMATS

pytestmark = pytest.mark.slow

triton = pytest.importorskip("triton")

TARGETS = [(("cuda", 90, 32), "cubin"), (("hip", "gfx942", 64), "hsaco")]


def test_the_kernels_agree_with_pytorch_under_the_interpreter():
    result = subprocess.run(
        [sys.executable, "-m", "tests.agent.census.kernel_checks"],
        env=os.environ | {"TRITON_INTERPRET": "1"},
        cwd=Path(__file__).parents[3],
        capture_output=True,
        text=True,
    )
    assert result.stdout == "checked 12 dtypes", result.stderr


@pytest.mark.parametrize(("target", "binary"), TARGETS)
@pytest.mark.parametrize("dtype", ["float8_e4m3fnuz", "bfloat16", "float32", "float64"])
def test_the_kernels_compile(target, binary, dtype, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from finitewatch.agent.census import triton_kernel as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    form = FORMATS[dtype]
    names = ("ELEMENT", "MASK", "LARGEST", "SPECIALS")
    constants = dict(zip(names, on_gpu.kernel_constants(form), strict=True)) | {"BLOCK": 1024}
    pointers = {"data": f"*i{form.bits}", "table": "*i64", "slots": "*i64", "flags": "*i64"}
    for kernel, more in [
        (kernels.finitewatch_census, {}),
        (kernels.finitewatch_census_many, {}),
        (kernels.finitewatch_census_strided, {"COMPLEX": form.bits >= 32}),
    ]:
        signature = {
            name: "constexpr" if name.isupper() else pointers.get(name, "i64")
            for name in kernel.arg_names
        }
        source = triton.compiler.ASTSource(kernel, signature, constants | more)
        assert triton.compile(source, GPUTarget(*target)).asm[binary].startswith(b"\x7fELF")


@pytest.mark.parametrize(("target", "binary"), TARGETS)
@pytest.mark.parametrize("name", ["finitewatch_flag", "finitewatch_copy_if"])
def test_the_conditional_kernels_compile(target, binary, name, tmp_path, monkeypatch):
    from triton.backends.compiler import GPUTarget

    from finitewatch.agent.census import triton_kernel as kernels

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    kernel = getattr(kernels, name)
    types = dict.fromkeys(("table", "slots", "flags", "latch"), "*i64") | {"BLOCK": "constexpr"}
    signature = {each: types.get(each, "i64") for each in kernel.arg_names}
    source = triton.compiler.ASTSource(kernel, signature, {"BLOCK": 1024})
    assert triton.compile(source, GPUTarget(*target)).asm[binary].startswith(b"\x7fELF")


def test_a_kernel_that_counts_wrongly_is_replaced_with_a_warning(monkeypatch, caplog):
    monkeypatch.setattr(on_gpu.TritonCounter, "count", lambda *_: None)
    monkeypatch.setattr(on_gpu.TritonCounter, "count_many", lambda *_: None)
    counter = on_gpu.counter_for.__wrapped__(torch.device("cpu"), torch.float32)
    slots = torch.zeros(1, 4, dtype=torch.int64)
    counter.count(torch.tensor([math.nan, -2.0]), slots, 0)
    assert on_gpu.decode_slot(slots[0].tolist(), "float32") == (1, 0, 0, 2)
    assert "with plain PyTorch, which is slower: ArithmeticError" in caplog.text
