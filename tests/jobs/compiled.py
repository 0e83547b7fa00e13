"""One model, compiled or graphed in each way. `python compiled.py train WAY FAULT` runs it.

The faults are set through buffers, so that they cause no recompilation and reach into CUDA graphs.
"""

import hashlib
import math
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch
import torch.nn.functional as F
from parts import DEVICE, main, show
from torch import nn
from torch.utils.checkpoint import checkpoint

BAD_STEP = 4
BACKEND = os.environ.get("JOB_BACKEND", "aot_eager")
_graphs = []


class Gate(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("heat", torch.tensor(0.1))
        self.register_buffer("keep", torch.tensor(1.0))

    def forward(self, x):
        x = x * torch.exp(x.abs() * self.heat)  # fault: forward gate
        return ((x.square() + 1) * self.keep).sqrt()  # fault: backward gate


class Block(nn.Module):
    breaks_graph = False

    def __init__(self, dropout):
        super().__init__()
        self.norm, self.up, self.drop = nn.LayerNorm(8), nn.Linear(8, 16), nn.Dropout(dropout)
        self.gate, self.down = Gate(), nn.Linear(16, 8)

    def forward(self, x, mask):
        h = self.norm(x)
        h = self.drop(self.up((h @ h.T + mask).softmax(-1) @ h))
        if self.breaks_graph:
            torch._dynamo.graph_break()
        return x + self.down(self.gate(h))


class Net(nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        self.blocks = nn.ModuleList(Block(dropout) for _ in range(3))
        self.head = nn.Linear(8, 5)
        self.register_buffer("calls", torch.tensor(0.0))
        self.call_block = lambda block, *args: block(*args)

    def forward(self, x):
        self.calls += 1
        mask = torch.full((len(x), len(x)), -math.inf, device=x.device).triu(1)
        for block in self.blocks:
            x = self.call_block(block, x, mask)
        return self.head(x).masked_fill(torch.arange(5, device=x.device) == 0, -math.inf)


def plant(net, x, labels, fault, is_now):
    net.blocks[1].gate.heat.fill_(1e4 if is_now and fault == "forward" else 0.1)
    net.blocks[1].gate.keep.fill_(0.0 if is_now and fault == "backward" else 1.0)
    x.normal_()
    labels.random_(1, 5)
    if is_now and fault == "input":
        x[0, 0].fill_(math.nan)
    if is_now and fault == "loss":
        labels.zero_()  # the banned class


def compiler(module, inputs):
    # Compiled autograd gives numbers to hooks too, although it then leaves them out.
    _graphs.append(re.sub(r"getitem_\d+", "getitem", module.code))
    return torch._dynamo.lookup_backend(BACKEND)(module, inputs)


def compile_(target, **options):
    return torch.compile(target, backend=compiler, **options)


def as_cuda_graph(step):
    """Its warm-up is three steps of training."""
    side, graph = torch.cuda.Stream() if DEVICE == "cuda" else None, torch.cuda.CUDAGraph()
    if side is not None:
        side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    with torch.cuda.graph(graph):
        loss = step()
    return lambda: graph.replay() or loss


def arrange(net, ways, x):
    if "break" in ways:
        Block.breaks_graph = True
    if "checkpoint" in ways or "reentrant" in ways:
        net.call_block = partial(checkpoint, use_reentrant="reentrant" in ways)
        x.requires_grad_("reentrant" in ways)
    if "function" in ways:
        net.call_block = compile_(net.call_block)
    for block in net.blocks if "block" in ways else ():
        block.compile(backend=compiler)
    if "callables" in ways:
        return torch.cuda.make_graphed_callables(net, (x,))
    if "overhead" in ways:
        return torch.compile(net, mode="reduce-overhead")
    return compile_(net, fullgraph="break" not in ways) if "model" in ways else net


def train(way, fault):
    ways = way.split("+")
    net = Net(0.1 * ("dropout" in ways)).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)
    x, labels = torch.ones(4, 8, device=DEVICE), torch.ones(4, dtype=torch.long, device=DEVICE)
    model = arrange(net, ways, x)

    def loss_of(x, labels):
        return F.cross_entropy(model(x), labels)

    def gradients_of(x, labels):
        optimizer.zero_grad()
        loss = loss_of(x, labels)
        loss.backward()
        return loss.detach()

    def whole_step(x, labels):
        loss = gradients_of(x, labels)
        optimizer.step()
        return loss

    if "loss" in ways:
        loss_of = compile_(loss_of, fullgraph=True)
    step_once, first = partial(compile_(whole_step) if "step" in ways else whole_step, x, labels), 0
    if "graph" in ways:
        step_once, first = as_cuda_graph(step_once), 3
    losses = []
    for step in range(first, BAD_STEP + 1 if "last" in ways else 8):
        with torch.no_grad():
            plant(net, x, labels, fault, step == BAD_STEP)
        if DEVICE == "cuda" and fault == "none" and step > 4:
            torch.cuda.set_sync_debug_mode("error")
        losses.append(step_once().clone())
    if DEVICE == "cuda":
        torch.cuda.set_sync_debug_mode("default")
    for step, loss in enumerate(losses):
        show(step, loss)
    print("calls", net.calls.item(), "then", torch.rand(1, device=DEVICE).item())
    show_graphs()


def show_graphs():
    print("graphs", len(_graphs), hashlib.sha256("".join(_graphs).encode()).hexdigest())


def transformed(way, fault):
    """With torch.func alone: the weights are in a dict, and there is no optimizer."""
    net = Net().to(DEVICE)
    net.forward = lambda x: net.head(net.blocks[1](net.blocks[0](x, 0), 0))
    weights = {name: each.detach().clone() for name, each in net.named_parameters()}
    x, labels = torch.ones(3, 4, 8, device=DEVICE), torch.ones(3, 4, device=DEVICE).long()

    def loss_of(weights, x, labels):
        return F.cross_entropy(torch.func.functional_call(net, weights, x), labels)

    def mean_loss_of(*args):
        return torch.func.vmap(loss_of, (None, 0, 0))(*args).mean()

    def per_sample(*args):
        each, losses = torch.func.vmap(torch.func.grad_and_value(loss_of), (None, 0, 0))(*args)
        return {name: gradients.mean(0) for name, gradients in each.items()}, losses.mean()

    def by_vjp(weights, *args):
        loss, backward = torch.func.vjp(lambda weights: mean_loss_of(weights, *args), weights)
        return backward(torch.ones_like(loss))[0], loss

    ways = {"vmap": per_sample, "grad": torch.func.grad_and_value(mean_loss_of), "vjp": by_vjp}
    gradients_of = compile_(per_sample) if way == "compiled" else ways[way]
    for step in range(8):
        plant(net, x, labels, fault, step == BAD_STEP)
        gradients, loss = gradients_of(weights, x, labels)
        weights = {name: each - 0.01 * gradients[name] for name, each in weights.items()}
        show(step, loss)


@torch.library.custom_op("jobs::flaky", mutates_args=())
def flaky(x: torch.Tensor) -> torch.Tensor:
    flaky.calls = getattr(flaky, "calls", 0) + 1
    return x * (math.nan if flaky.calls == BAD_STEP + 1 else 1)


flaky.register_fake(torch.empty_like)
flaky.register_autograd(lambda _, gradient: gradient)


def _fit(model, loss_at):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(8):
        optimizer.zero_grad()
        (loss := loss_at(step)).backward()
        optimizer.step()
        show(step, loss)


def transient():
    net = Net().to(DEVICE)
    net.blocks[1].gate.forward = flaky
    model, x = compile_(net), torch.ones(4, 8, device=DEVICE)
    _fit(model, lambda _: model(x)[:, 1:].square().mean())


def wide_output(way, fault):
    """Its output is large enough to be read only after a bad loss, which ignores its first row."""
    net = Net()
    net.head = nn.Linear(8, 300_000)
    net.forward = lambda x: net.head(net.blocks[1].gate(x))
    model = compile_(net.to(DEVICE)) if way == "model" else net.to(DEVICE)

    def loss_at(step):
        x = torch.ones(4, 8, device=DEVICE, requires_grad=True)
        if step == BAD_STEP and fault == "head":
            net.head.weight.data[0] = 3e38
        elif step == BAD_STEP:
            x.data[int(fault == "loss")] = 1e4
        return model(x).square()[1:].mean()

    _fit(model, loss_at)


def compiled_before_watching():
    import finitewatch

    net, x, labels = Net().to(DEVICE), torch.ones(4, 8, device=DEVICE), torch.ones(4).long()
    model = compile_(net)
    model(x)
    finitewatch.watch(model)

    def loss_at(step):
        plant(net, x, labels, "backward", step == BAD_STEP)
        return model(x)[:, 1:].square().mean()

    _fit(model, loss_at)


def hidden(way, fault):
    """A faulty block runs where no module call can be seen."""
    net, x, labels = Net().to(DEVICE), torch.ones(4, 8, device=DEVICE), torch.ones(4).long()
    if way == "scripted":
        net.blocks[1] = torch.jit.trace(net.blocks[1], (x, x[:, :4]))
    else:
        net.call_block = lambda block, *args: ThreadPoolExecutor(1).submit(block, *args).result()

    def loss_at(step):
        plant(net, x, labels, fault, step == BAD_STEP)
        return net(x)[:, 1:].square().mean()

    _fit(net, loss_at)


def missing_values():
    """One output has NaN in every step, which the loss leaves out."""
    net, x, labels = Net().to(DEVICE), torch.ones(4, 8, device=DEVICE), torch.ones(4).long()
    model = compile_(lambda x: (out := net(x)[:, 1:], (-out.detach().abs()).log()))

    def loss_at(step):
        plant(net, x, labels, "forward", step == BAD_STEP)
        return model(x)[0].square().mean()

    _fit(net, loss_at)


if __name__ == "__main__":
    main(globals())
