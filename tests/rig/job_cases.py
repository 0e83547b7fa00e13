"""What each job in tests/jobs does wrong, and where."""

from pathlib import Path
from typing import NamedTuple

JOBS = Path(__file__).parent.parent / "jobs"


class Case(NamedTuple):
    arguments: tuple[str, ...]
    evidence: str
    step: int
    phase: str
    module: str | None = None
    marker: str | None = None  # of the line that --deep names
    rank: int = 0
    state: str = "job_ended"
    doubts: tuple[str, ...] = ()

    def __str__(self):
        return " ".join(self.arguments)


def case(command, *expected, **more):
    return Case(tuple(command.split(",")), *expected, **more)


def check(report, case):
    [incident] = report["incidents"]
    origin = incident["origin"]
    found = incident["evidence"][0], *(origin[key] for key in ("step", "phase", "module", "rank"))
    assert found == (case.evidence, case.step, case.phase, case.module, case.rank), origin
    assert incident["severity"] == ("warning" if case.evidence == "invalid_loss" else "critical")
    assert (incident["state"], tuple(origin["doubts"])) == (case.state, case.doubts), incident
    return origin


DAMAGE, ROOT = "damaged_weights", "blocks.1.root"
BLIND = ("blind_spot",)
LOOPS = [
    case("fault,input", DAMAGE, 3, "input"),
    case("fault,forward", DAMAGE, 3, "forward", ROOT, "root"),
    case("fault,backward", DAMAGE, 3, "backward", ROOT, "root"),
    case("between_builtins,model,8", DAMAGE, 3, "backward", "wide", "wide"),
    case("between_builtins,model,300000", DAMAGE, 3, "backward", "wide"),
    case("between_builtins,loss,300000", DAMAGE, 3, "backward"),
    case("between_builtins,penalty,8", DAMAGE, 3, "backward", "wide"),
    case("builtins_in_a_block,forward", DAMAGE, 3, "forward", "2.mlp.0"),
    case("builtins_in_a_block,backward", DAMAGE, 3, "backward", "1"),
    case("gradient_overflows", DAMAGE, 3, "backward", "stack.1"),
    *(case(f"deep_stack,{n}", DAMAGE, 2, "forward", str(n)) for n in (0, 22, 42, 88)),
    case("accumulation", DAMAGE, 3, "forward", "blocks.0.root", "root"),
    case("accumulation_that_skips_a_micro_batch", DAMAGE, 5, "backward", "blocks.0.root", "root"),
    case("dict_outputs,output", "invalid_loss", 4, "forward", "heads", "log", state="recovered"),
    case("dict_outputs,keyword", DAMAGE, 4, "input"),
    *(
        case(f"checkpointing,{kind},{phase}", DAMAGE, 2, phase, ROOT, "root")
        for kind in ("reentrant", "plain")
        for phase in ("forward", "backward")
    ),
    case("batch_norm", DAMAGE, 4, "input"),
    case("batch_norm_overflows", DAMAGE, 4, "forward", "0"),
    case("skips_bad_batches,4", "invalid_loss", 4, "input", state="recovered"),
    case("skips_bad_batches,0,1", "invalid_loss", 0, "input", state="recovered"),
    case("skips_bad_batches,9", "invalid_loss", 9, "input"),
    case("skips_bad_batches,3,4,5,6,7,8,9", "loss_stays_invalid", 3, "input"),
    case("skips_bad_labels,5,6", "invalid_loss", 5, "loss", state="recovered"),
    case("skips_bad_gradients", DAMAGE, 5, "input"),
    case("raises,input", "job_died", 3, "input"),
    case("raises,loss", "job_died", 3, "loss", None, "raises"),
    case("raises_inside_the_model", "job_died", 2, "forward", "blocks.0.root", "root"),
    case("scaler,3,1e12,30", "steps_keep_being_skipped", 3, "backward", ROOT, "root"),
    case("scaler,3,1e12,30,fused", "steps_keep_being_skipped", 3, "backward", ROOT, "root"),
    case("scaler,2,8,6", "loss_scale_collapsed", 2, "backward", ROOT, "root"),
    case("adversarial", DAMAGE, 5, "input"),
    case("no_optimizer", DAMAGE, 4, "input"),
    case("closure", DAMAGE, 3, "input"),
    case("recurrent", DAMAGE, 4, "input"),
    case("evaluation", DAMAGE, 3, "input"),
    case("loop_inside_a_module", DAMAGE, 5, "input"),
    case("replaces_a_bad_loss", "loss_stays_invalid", 3, "input"),
    case("meta_learning", DAMAGE, 4, "input"),
    case("perturbed", DAMAGE, 2, "input"),
    case("teacher", DAMAGE, 3, "forward", "teacher.head", "teacher"),
    case("new_thread_each_step", DAMAGE, 4, "input"),
    case("loss_module", DAMAGE, 2, "input"),
    case("masked_from_the_start", "loss_stays_invalid", 0, "forward", "softmax", "softmax"),
    case("transformer", DAMAGE, 4, "forward", "layers.1.linear2"),
    *(
        case(f"nested_input,{how}", DAMAGE, 3, "input")
        for how in ("long", "deep", "after numbers", "object")
    ),
    case("nested_input,too long", DAMAGE, 3, "forward", "", doubts=BLIND),
    case("resumes,once", DAMAGE, 1003, "input"),
    case("resumes,step", DAMAGE, 1030, "input"),
]
RANKS = [
    case("pipeline,2,forward", DAMAGE, 3, "forward", "blocks.0.root", rank=2),
    case("pipeline,2,backward", DAMAGE, 3, "backward", "blocks.0.root", rank=2),
    case("pipeline,1,forward", DAMAGE, 3, "forward", "blocks.0.root", rank=1),
    case("data_parallel,ddp,backward", DAMAGE, 3, "backward", ROOT, rank=2),
    case("data_parallel,by hand,backward", DAMAGE, 3, "backward", ROOT, rank=2),
    case("fully_sharded", DAMAGE, 3, "backward", ROOT, rank=1),
    *(
        case(f"gated,{layout},{phase}", DAMAGE, 3, phase, "blocks.1.gate", rank=1)
        for layout, phase in (
            *(("tensor", "forward"), ("tensor", "backward"), ("ddp+model", "backward")),
            *(("fsdp+block", "forward"), ("fsdp+block", "backward"), ("fsdp+model", "forward")),
            ("tensor+block", "forward"),
        )
    ),
    *(
        case(
            f"gated,{layout},backward", DAMAGE, 3, "backward", "blocks.1.gate", rank=1, doubts=BLIND
        )
        for layout in ["tensor+model"]
    ),
    case("scheduled,GPipe,forward", DAMAGE, 3, "forward", "gate"),
    case("scheduled,1F1B,backward", DAMAGE, 3, "backward", "gate", rank=1),
    case("scheduled,Interleaved1F1B,forward", DAMAGE, 3, "forward", "gate"),
    case("scheduled,InterleavedZeroBubble,backward", DAMAGE, 3, "backward", "gate", rank=1),
]
HEALTHY = [
    "missing_values",
    "cleans_its_gradients",
    "sparse_and_transformed",
    "scaler,3,1e12,27",
    "raises_for_another_reason",
    "grows",
    "logs_a_nan",
    "gradient_penalty",
    "leaves_no_garbage",
    "keeps_its_locals",
]
