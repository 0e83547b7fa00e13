"""Graphs that are more than a forward pass. `python compiled_graphs.py JOB [FAULT]` runs one."""

import math
from functools import partial

import torch
from compiled import BAD_STEP, Gate, compile_, show_graphs
from parts import DEVICE, main, show
from torch import nn


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.gate = nn.Linear(8, 8), Gate()

    def forward(self, x):
        return self.gate(self.up(x))


class Net(nn.Module):
    def __init__(self, block=Block):
        super().__init__()
        self.blocks = nn.ModuleList(block() for _ in range(2))

    def forward(self, x):
        return self.blocks[1](self.blocks[0](x))


def run(net, fault, step_once):
    gate = net.to(DEVICE).get_submodule("blocks.1.gate")
    for step in range(7):
        gate.heat.fill_(1e4 if step == BAD_STEP and fault == "forward" else 0.1)
        gate.keep.fill_(0.0 if step == BAD_STEP and fault == "backward" else 1.0)
        show(step, step_once(step, torch.randn(4, 8, device=DEVICE)))
    show_graphs()


def fit(net, fault, loss_of, backward=torch.Tensor.backward):
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def step_once(step, x):
        optimizer.zero_grad()
        backward(loss := loss_of(step, x))
        optimizer.step()
        return loss

    run(net, fault, step_once)


def fit_compiled(net, fault):
    model = compile_(net, fullgraph=True)
    fit(net, fault, lambda _, x: model(x).mean())


def region(fault):
    class Region(Block):
        @torch.compiler.nested_compile_region
        def forward(self, x):
            return self.gate(self.up(x))

    fit_compiled(Net(Region), fault)


def branch(fault):
    class Branch(Net):
        def forward(self, x):
            first, second = self.blocks
            return torch.cond(x.abs().sum() < 0, lambda x: first(x), lambda x: second(x), (x,))

    fit_compiled(Branch(), fault)


def own_update(fault, way="compiled"):
    """There is no optimizer, and a compiled step returns only its loss."""
    torch._dynamo.config.trace_autograd_ops = True
    net = Net().to(DEVICE)
    weights = list(net.parameters())

    def step_once(x):
        loss = net(x).mean()
        gradients = torch.autograd.grad(loss, weights)
        with torch.no_grad():
            torch._foreach_add_(weights, gradients, alpha=-0.01)
        return loss.detach()

    step_once = compile_(step_once, fullgraph=True) if way == "compiled" else step_once
    run(net, fault, lambda _, x: step_once(x))


def labels(fault):
    """Every other batch has a NaN label, which is masked unless it is the fault."""
    net = Net()

    @compile_
    def loss_of(x, y):
        return (net(x) - (y if fault == "loss" else y.nan_to_num())).square().mean()

    def loss_at(step, x):
        y = torch.ones_like(x)
        y[0, 0] = math.nan if step == BAD_STEP or (step % 2 == 0 and fault != "loss") else 1
        return loss_of(x, y)

    fit(net, fault, loss_at)


def compiled_loss(_):
    net, loss_of = Net(), compile_(lambda x, y: (x - y).square().mean())

    def loss_at(step, x):
        return loss_of(net(x), torch.full_like(x, math.nan if step == BAD_STEP else 1))

    fit(net, "none", loss_at)


def scales_its_batch(_):
    net = Net()
    loss_of = compile_(lambda x: net(x.mul_(2)).mean())
    fit(net, "none", lambda step, x: loss_of(x * (math.nan if step == BAD_STEP else 1)))


def compiled_autograd(fault):
    torch._dynamo.config.compiled_autograd = True
    net = Net()
    fit(net, fault, lambda _, x: net(x).mean(), compile_(lambda loss: loss.backward()))


def exported(fault):
    net = torch.export.export(Net().to(DEVICE), (torch.ones(4, 8, device=DEVICE),)).module()
    fit(net, fault, lambda _, x: net(x).mean())


def made_on_the_fly(fault):
    net = Net()
    loss_of = compile_(lambda x: nn.Sequential(net, nn.Tanh())(x).mean(), fullgraph=True)
    fit(net, fault, lambda _, x: loss_of(x))


class Normalise(nn.Module):
    """A row that is dropped whole gives 0/0."""

    def forward(self, x):
        x = nn.functional.dropout(x[:, :3], 0.3)
        return (x / x.abs().sum(-1, keepdim=True)).repeat(1, 3)[:, :8]


class Square(nn.Module):
    """It overflows float16, but not in a fused kernel."""

    def forward(self, x):
        x = (x * 300).half()
        return (x * x / 65536).float()


def differs_under_inductor(kind):
    first = [Normalise() for _ in range(4)] if kind == "random" else [Square()]
    net = Net()
    net.first = nn.Sequential(*first)
    net.forward = lambda x: net.blocks[1](net.first(x.repeat(4, 1)))
    fit(net, "forward", partial(lambda model, _, x: model(x).mean(), torch.compile(net)))


if __name__ == "__main__":
    main(globals())
