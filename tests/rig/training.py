"""The tensor records of a made-up rank."""


def steps(count, fault=None, *, role="origin", phase="forward", until=None, **evidence):
    """A rank's records, as a list for each step. Without `evidence` its weights are damaged."""
    batches = []
    for step in range(count):
        row = {"turn": step, "step": step}
        if fault is None or not fault <= step < (until or count):
            batches.append([row | {"record": "step"}])
            continue
        row |= {"fault_turn": fault, "fault_step": fault}
        runs = {k: step - fault + 1 if v is True else v for k, v in evidence.items()}
        first = {
            "record": "tensor",
            "role": role,
            "phase": phase,
            "module": "m",
            "tensor": "output",
            "nan": 2,
        }
        summary = row | {"record": "step"} | (runs or {"damaged": 1})
        batches.append([row | first, summary] if step == fault else [summary])
    return batches


def send(run, rank, batches, world_size=None, **source):
    for batch in batches:
        run.tensors(batch, node=f"n{rank}", rank=rank, world_size=world_size, **source)
