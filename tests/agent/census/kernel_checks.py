"""The Triton kernels against PyTorch. Run as a module, it checks them under the interpreter."""

import sys
from unittest import mock

import torch

from finitewatch.agent.census import copies
from finitewatch.agent.census.census import summarise
from finitewatch.agent.census.copies import PinnedBuffer, span_of
from finitewatch.agent.census.launches import launcher_for
from finitewatch.agent.census.on_gpu import PlainCounter, TritonCounter, counter_for, decode_slot
from finitewatch.agent.census.readings import new_latch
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


def check_conditional_kernels(device):
    device = torch.device(device)
    flag, counter = launcher_for(device, "finitewatch_flag"), counter_for(device, torch.float32)
    slots, latch = torch.zeros(700, 4, dtype=torch.int64, device=device), new_latch(device)
    slots[:, 3], slots[600, 2] = 5, 1  # all have a magnitude, and one has -Inf
    # The slots to look at, the kinds that count, whether the host knows of one, and the claim.
    tries = [
        (0, 600, 3, 0, 0),
        (9, 601, 2, 0, 0),
        (9, 601, 3, 0, 0),
        (0, 0, 3, 1, 1),
        (0, 0, 3, 1, 1),
    ]
    flags = torch.zeros(len(tries), 4, dtype=torch.int64, device=device)
    for index, (*span, claim) in enumerate(tries):
        flag((1, 1, 1), flags, index, slots, *span, latch, claim, 1024)
    assert flags[:, 0].tolist() == [0, 0, 1, 1, 0]

    tensor, counted = torch.full((70_001,), torch.nan, device=device), torch.zeros_like(flags)
    for index in (0, 2):
        counter.count_many([tensor], counted, index, (flags, index))
    assert counted[:3, 0].tolist() == [0, 0, 70_001]

    whole = torch.arange(600, device=device)
    tensors = [
        whole,
        whole.half()[3:].view(3, -1).T,
        whole.bool()[5::7],
        whole[:0],
        whole[7].float(),
    ]
    spans, buffer = [span_of(each) for each in tensors], PinnedBuffer(device)
    with mock.patch.object(copies, "_CHUNK_BYTES", 1024):
        buffer.grow(sum(span.size for span in spans))
        buffer.copy_if(spans, flags, 2)
        originals = [each.cpu().clone() for each in tensors]
        whole.zero_()
        buffer.copy_if(spans, flags, 0)
        assert not whole.any()
        for copy, original, tensor in zip(buffer.read(spans), originals, tensors, strict=True):
            assert torch.equal(copy, original)
            assert copy.stride() == tensor.stride()


if __name__ == "__main__":
    check_conditional_kernels("cpu")
    for each in SMALL + WIDE:
        check_kernels("cpu", each)
    sys.stdout.write(f"checked {len(SMALL + WIDE)} dtypes")
