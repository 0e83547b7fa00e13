"""What the training jobs of the tests are built from. JOB_DEVICE=cuda runs them on a GPU."""

import os
import sys
from pathlib import Path

import torch
from torch import nn

NAN = float("nan")
DEVICE = os.environ.get("JOB_DEVICE", "cpu")


class Root(nn.Module):
    """A square root: NaN below 0, and an infinite slope at 0."""

    def __init__(self):
        super().__init__()
        self.fault = None

    def forward(self, x):
        x = x.abs() + 1
        if self.fault == "forward":
            x = -x
        if self.fault == "backward":
            x = x * 0
        return x.sqrt()  # fault: root


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.act = nn.ReLU(inplace=True)
        self.root = Root()

    def forward(self, x):
        return x + self.root(self.act(self.linear(x)))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Linear(8, 8)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(8, 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x)
        return self.head(x)


def with_sgd(model):
    model = model.to(DEVICE)
    return model, torch.optim.SGD(model.parameters(), lr=0.01)


def batch(bad=False):
    x = torch.randn(4, 8)
    if bad:
        x[1, 2] = NAN
    return x.to(DEVICE)


def show(step, loss):
    os.write(1, f"{step} {float(loss.detach())!r}\n".encode())


def train(model, optimizer, loss_at, steps=8):
    for step in range(steps):
        optimizer.zero_grad()
        loss = loss_at(step)
        loss.backward()
        optimizer.step()  # fault: update
        show(step, loss)


def main(jobs):
    torch.manual_seed(0)
    torch.set_num_threads(1)
    jobs[sys.argv[1]](*sys.argv[2:])


def line_of(marker):
    for path in Path(__file__).parent.glob("*.py"):
        for number, line in enumerate(path.read_text().splitlines(), 1):
            if line.endswith(f"# fault: {marker}"):
                return str(path), number
    raise LookupError(marker)
