"""The census on a GPU: one pass over memory, on integers, into a slot of four int64.

A slot holds the counts of NaN, +Inf and -Inf and the bits of the largest finite magnitude. Kernels
only add to the counts and raise the maximum, so a slot must start as zeros. For complex tensors the
bits are those of a float64.
"""

# Triton reads annotations as types of its own, and knows only `tl.constexpr` and `tl.tensor`.
# mypy: ignore-errors

import triton
import triton.language as tl


@triton.jit
def _classify(
    bits: tl.tensor, MASK: tl.constexpr, LARGEST: tl.constexpr, SPECIALS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    magnitude = bits & MASK
    if SPECIALS == 0:
        is_inf = magnitude == LARGEST + 1
        is_nan = magnitude > LARGEST + 1
    else:
        is_inf = magnitude < 0
        is_nan = (magnitude > LARGEST) if SPECIALS == 1 else (magnitude == 0) & (bits < 0)
    return is_nan, is_inf & (bits >= 0), is_inf & (bits < 0), magnitude


@triton.jit
def _widen(bits: tl.tensor) -> tl.tensor:
    return bits if bits.dtype == tl.int64 else bits.to(tl.int32)


@triton.jit
def _as_float64(magnitude: tl.tensor, element: tl.constexpr) -> tl.tensor:
    if element == tl.int64:
        value = magnitude.to(tl.float64, bitcast=True)
    elif element == tl.int32:
        value = magnitude.to(tl.float32, bitcast=True).to(tl.float64)
    else:
        value = magnitude.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32).to(tl.float64)
    return value


@triton.jit
def _publish(
    slot: tl.tensor, nan: tl.tensor, posinf: tl.tensor, neginf: tl.tensor, largest: tl.tensor
) -> None:
    if nan > 0:
        tl.atomic_add(slot, nan, sem="relaxed")
    if posinf > 0:
        tl.atomic_add(slot + 1, posinf, sem="relaxed")
    if neginf > 0:
        tl.atomic_add(slot + 2, neginf, sem="relaxed")
    tl.atomic_max(slot + 3, largest.to(tl.int64), sem="relaxed")


@triton.jit
def _count_block(
    bits: tl.tensor,
    slot: tl.tensor,
    MASK: tl.constexpr,
    LARGEST: tl.constexpr,
    SPECIALS: tl.constexpr,
) -> None:
    """A clean block costs one mask and one maximum per element."""
    bits = _widen(bits)
    largest = tl.max(bits & MASK)
    if SPECIALS == 2 or largest > LARGEST:
        is_nan, is_posinf, is_neginf, magnitude = _classify(bits, MASK, LARGEST, SPECIALS)
        _publish(
            slot,
            tl.sum(is_nan.to(tl.int32)).to(tl.int64),
            tl.sum(is_posinf.to(tl.int32)).to(tl.int64),
            tl.sum(is_neginf.to(tl.int32)).to(tl.int64),
            tl.max(tl.where(magnitude <= LARGEST, magnitude, 0)),
        )
    else:
        tl.atomic_max(slot + 3, largest.to(tl.int64), sem="relaxed")


@triton.jit
def _count_span(
    data: tl.tensor,
    slot: tl.tensor,
    start: tl.tensor,
    elements: tl.tensor,
    MASK: tl.constexpr,
    LARGEST: tl.constexpr,
    SPECIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    lanes = tl.arange(0, BLOCK)
    if start + BLOCK <= elements:  # without a mask, loads are 16 bytes wide whatever the length
        bits = tl.load(data + start + lanes)
    else:
        bits = tl.load(data + start + lanes, start + lanes < elements, other=0)
    _count_block(bits, slot, MASK, LARGEST, SPECIALS)


@triton.jit(do_not_specialize=["slot_index", "elements"])
def finitewatch_census(
    data: tl.tensor,
    slots: tl.tensor,
    slot_index: tl.int64,
    elements: tl.int64,
    ELEMENT: tl.constexpr,
    MASK: tl.constexpr,
    LARGEST: tl.constexpr,
    SPECIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A tensor whose elements lie side by side."""
    start = tl.program_id(0).to(tl.int64) * BLOCK
    slot = slots + 4 * slot_index
    _count_span(data, slot, start, elements, MASK, LARGEST, SPECIALS, BLOCK)


@triton.jit(do_not_specialize=["slot_index", "flag_index"])
def finitewatch_census_many(
    table: tl.tensor,
    slots: tl.tensor,
    slot_index: tl.int64,
    flags: tl.tensor,
    flag_index: tl.int64,
    ELEMENT: tl.constexpr,
    MASK: tl.constexpr,
    LARGEST: tl.constexpr,
    SPECIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A row of programs per tensor. `table` has each tensor's address (aligned) and length.

    With a `flag_index` of 0 or more, nothing is read unless that slot of `flags` is set.
    """
    tensor = tl.program_id(1)
    data = tl.multiple_of(tl.load(table + 2 * tensor).to(tl.pointer_type(ELEMENT)), 16)
    elements = tl.load(table + 2 * tensor + 1)
    elements *= tl.load(flags + 4 * flag_index, flag_index >= 0, other=1)
    slot = slots + 4 * (slot_index + tensor)
    start = tl.program_id(0).to(tl.int64) * BLOCK
    while start < elements:
        _count_span(data, slot, start, elements, MASK, LARGEST, SPECIALS, BLOCK)
        start += tl.num_programs(0) * BLOCK


@triton.jit(do_not_specialize=["slot_index", "elements", "n1", "n2", "n3", "s0", "s1", "s2", "s3"])
def finitewatch_census_strided(
    data: tl.tensor,
    slots: tl.tensor,
    slot_index: tl.int64,
    elements: tl.int64,
    n1: tl.int64,
    n2: tl.int64,
    n3: tl.int64,
    s0: tl.int64,
    s1: tl.int64,
    s2: tl.int64,
    s3: tl.int64,
    COMPLEX: tl.constexpr,
    ELEMENT: tl.constexpr,
    MASK: tl.constexpr,
    LARGEST: tl.constexpr,
    SPECIALS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Up to four dimensions of sizes `n` and strides `s`, real or complex."""
    index = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = index < elements
    outer = index // n3
    outermost = outer // n2
    place = data + (index % n3) * s3 + (outer % n2) * s2 + (outermost % n1) * s1
    place += (outermost // n1) * s0
    bits = tl.load(place, inside, other=0)
    slot = slots + 4 * slot_index
    if COMPLEX:
        nan_a, posinf_a, neginf_a, a = _classify(_widen(bits), MASK, LARGEST, SPECIALS)
        imaginary = _widen(tl.load(place + 1, inside, other=0))
        nan_b, posinf_b, neginf_b, b = _classify(imaginary, MASK, LARGEST, SPECIALS)
        is_nan = nan_a | nan_b
        is_posinf = (posinf_a | posinf_b) & ~is_nan
        is_neginf = (neginf_a | neginf_b) & ~is_nan & ~is_posinf
        is_finite = ~(is_nan | is_posinf | is_neginf)
        high = _as_float64(tl.where(is_finite, tl.maximum(a, b), 0), ELEMENT)
        low = _as_float64(tl.where(is_finite, tl.minimum(a, b), 0), ELEMENT)
        ratio = low / tl.where(high > 0, high, 1.0)
        modulus = (high * tl.sqrt(1.0 + ratio * ratio)).to(tl.int64, bitcast=True)
        _publish(
            slot,
            tl.sum(is_nan.to(tl.int32)).to(tl.int64),
            tl.sum(is_posinf.to(tl.int32)).to(tl.int64),
            tl.sum(is_neginf.to(tl.int32)).to(tl.int64),
            tl.minimum(tl.max(modulus), 0x7FEFFFFFFFFFFFFF),
        )
    else:
        _count_block(bits, slot, MASK, LARGEST, SPECIALS)


@triton.jit(do_not_specialize=["flag_index", "first", "stop", "kinds", "is_known", "claim"])
def finitewatch_flag(
    flags: tl.tensor,
    flag_index: tl.int64,
    slots: tl.tensor,
    first: tl.int64,
    stop: tl.int64,
    kinds: tl.int64,
    is_known: tl.int64,
    latch: tl.tensor,
    claim: tl.int64,
    BLOCK: tl.constexpr,
) -> None:
    """Sets a flag if a slot from `first` to `stop` has counted one of the first `kinds` kinds.

    The flag is set only while `latch` is 0, and `latch` is then raised to `claim`.
    """
    lanes = tl.arange(0, BLOCK)
    found = is_known
    start = 4 * first
    while start < 4 * stop:
        is_count = (start + lanes < 4 * stop) & (lanes % 4 < kinds)
        found += tl.max(tl.load(slots + start + lanes, is_count, other=0))
        start += BLOCK
    if found > 0:  # noqa: SIM102 (Triton evaluates both sides of `and`)
        if tl.atomic_max(latch, claim) == 0:
            tl.store(flags + 4 * flag_index, 1)


@triton.jit(do_not_specialize=["flag_index"])
def finitewatch_copy_if(
    table: tl.tensor, flags: tl.tensor, flag_index: tl.int64, BLOCK: tl.constexpr
) -> None:
    """A row of programs per span. `table` has each span's source, target and length in words."""
    if tl.load(flags + 4 * flag_index) != 0:
        row = table + 3 * tl.program_id(1)
        source = tl.load(row).to(tl.pointer_type(tl.int64))
        target = tl.load(row + 1).to(tl.pointer_type(tl.int64))
        words = tl.load(row + 2)
        start = tl.program_id(0).to(tl.int64) * BLOCK
        while start < words:
            lanes = start + tl.arange(0, BLOCK)
            tl.store(target + lanes, tl.load(source + lanes, lanes < words), lanes < words)
            start += tl.num_programs(0) * BLOCK
