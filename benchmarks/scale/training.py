"""The tensor records of one rank of a simulated training job."""

from collections.abc import Iterable, Iterator

from finitewatch.protocol.batches import encode_batch
from finitewatch.protocol.source import Source
from finitewatch.protocol.tensor_records import Row, to_tensor_table

BATCH_SECONDS, STEPS_PER_BATCH = 2.0, 4  # a client holds clean steps back for 2 s


def rank_sources(job_id: str, ranks: int) -> list[Source]:
    return [
        Source(job_id, f"node-{n // 8:04}", rank=n, gpu_uuid=f"GPU-{n:036}", world_size=ranks)
        for n in range(ranks)
    ]


def steps_batch(
    steps: Iterable[int], fault_step: int | None = None, *, is_origin: bool = False
) -> tuple[bytes, int]:
    """The encoded batch, and its rows."""
    rows = [row for step in steps for row in _rows(step, fault_step, is_origin)]
    return encode_batch(to_tensor_table(rows)).to_pybytes(), len(rows)


def _rows(step: int, fault_step: int | None, is_origin: bool) -> Iterator[Row]:
    when = {"turn": step, "step": step}
    summary = {
        **when,
        **{"record": "step", "step_source": "inferred", "elements": 10**9},
        **{"bad_losses": 0, "skips": 0, "damaged": 0, "seconds": 0.5, "profiled_seconds": 0.0},
        **{"headroom": 1e30 / (step + 1), "abs_max": 3e8 * (step + 1), "dtype": "bfloat16"},
        **{"module": "layers.11.attention.output", "tensor": "output"},
    }
    if fault_step is None or step < fault_step:
        yield summary
        return
    fault = {**when, "fault_turn": fault_step, "fault_step": fault_step}
    tensor = {**fault, "record": "tensor", "dtype": "bfloat16", "elements": 4096, "nan": 4096}
    if step == fault_step:
        role, phase = ("origin", "forward") if is_origin else ("received", "backward")
        yield {**tensor, "role": role, "phase": phase, "order": 7, "module": "layers.7.mlp"}
        yield {**tensor, "role": "damage", "phase": "optimizer", "order": 90, "module": "head"}
    else:
        yield {**tensor, "role": "counted", "phase": "forward"}
    yield summary | fault | {"damaged": 200, "bad_losses": step - fault_step + is_origin}
