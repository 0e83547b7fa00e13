"""The Triton kernels against PyTorch. Run as a module, it checks them under the interpreter."""

import sys

import torch

from finitewatch.agent.census.census import summarise
from finitewatch.agent.census.on_gpu import PlainCounter, TritonCounter, counter_for, decode_slot
from finitewatch.agent.census.torch_layouts import dtype_name
from tests.rig.tensors import (
    LAYOUTS,
    SMALL,
    WIDE,
    counts_of,
    every_pattern,
    expected_counts,
    random_bits,
)


def check_kernels(device, dtype):
    fused = counter_for(torch.device(device), dtype)
    assert isinstance(fused, TritonCounter)
    bits = random_bits(dtype).to(device)
    singles = [layout(bits) for layout in LAYOUTS.values()]
    many = [random_bits(dtype, (n,), seed=n).to(device) for n in (1, 100, 70_001)]
    if dtype in SMALL:
        patterns = every_pattern(dtype)
        clean = patterns.view(-1, 1).view(torch.uint8)[patterns.double().isfinite()].view(dtype)
        many += [patterns.to(device), clean.to(device)]
    singles += many
    for counter in (fused, PlainCounter()):
        slots = torch.zeros(len(singles) + len(many), 4, dtype=torch.int64, device=device)
        for index, tensor in enumerate(singles):
            counter.count(tensor, slots, index)
        counter.count_many(many, slots, len(singles))
        for tensor, slot in zip(singles + many, slots.tolist(), strict=True):
            found = summarise(decode_slot(slot, dtype_name(tensor)), "", (), tensor.numel())
            assert counts_of(found) == expected_counts(tensor), (counter, dtype, tensor.stride())


if __name__ == "__main__":
    for each in SMALL + WIDE:
        check_kernels("cpu", each)
    sys.stdout.write(f"checked {len(SMALL + WIDE)} dtypes")
