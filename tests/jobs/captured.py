"""Jobs to capture and replay. `python captured.py train FAULT [MORE...]` runs one.

Their data differs from run to run, so only a capture can bring a step back. A fault that happens
once is planted only while the file that ONCE names does not exist.
"""

import os
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from parts import DEVICE, main, show
from torch import nn

BAD_STEP = 3


class Scale(nn.Module):
    factor = 1.0

    def forward(self, x):
        return x * self.factor  # fault: scale


class Drop(nn.Dropout):
    def forward(self, x):
        return F.dropout(x, self.p)


class Net(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.up, self.drop = nn.Linear(8, 64), Drop(dropout)
        self.scale, self.down = Scale(), nn.Linear(64, 1)

    def forward(self, x):
        return self.down(self.scale(self.drop(self.up(x)))).float()


def is_once():
    marker = Path(os.environ["ONCE"])
    return not marker.exists() and marker.touch() is None


def flip_a_bit(_module, _inputs, output):
    """The highest of the exponent, which turns a value between 1 and 2 into a NaN."""
    values = output.detach().view(-1)
    index = ((values.abs() > 1) & (values.abs() < 2)).int().argmax()
    values.view(torch.int16)[index] ^= 1 << 14


def train(fault, *more):
    torch.seed()
    net = Net(0.5 * ("dropout" in more)).to(DEVICE)
    optimizer = torch.optim.Adam(net.parameters(), lr=1e-3)

    def loss_of(x, y):
        with torch.autocast(DEVICE, torch.float16):
            out = net(x)
        return F.mse_loss(out, y.log())  # fault: label

    if "compiled" in more:
        loss_of = torch.compile(loss_of, backend="aot_eager")
    if "block" in more:
        net.drop.compile(backend="aot_eager")
    for step in range(6):
        is_now, hook = step == BAD_STEP, None
        optimizer.zero_grad()
        for part in range(2):
            x, y = 2 * torch.randn(16, 8).to(DEVICE), 1 + torch.rand(16, 1).to(DEVICE)
            net.scale.factor = 100.0 if is_now and fault == "overflow" else 1.0
            if is_now and part and fault == "overflow":
                x *= 1000
            if is_now and part and fault == "label":
                y[3] = -1
            if is_now and part and (fault == "hook" or (fault == "flip" and is_once())):
                hook = net.up.register_forward_hook(flip_a_bit)
            loss = loss_of(x, y)
            (loss * 1e-4).backward()
        if hook:
            hook.remove()
        if is_now and fault == "update":
            optimizer.param_groups[0]["lr"] = float("inf")
        optimizer.step()
        show(step, loss)


class Batch:
    def __init__(self, x, lengths, extra):
        self.x, self.lengths, self.extra = x, lengths, extra


class Pool(nn.Module):
    def forward(self, batch):
        return batch.x / torch.tensor([*batch.lengths, *batch.extra]).prod()  # fault: pool


class Statistic(nn.Module):
    def forward(self, x):
        return (-x.abs()).log()


class Pooled(nn.Module):
    """Its second output is NaN in every step, and the loss does not use it."""

    def __init__(self):
        super().__init__()
        self.statistic, self.pool, self.head = Statistic(), Pool(), nn.Linear(8, 1)

    def forward(self, batch):
        statistic = self.statistic(batch.x)
        return self.head(self.pool(batch)), statistic


def objects(where):
    """A length of 0 is in a list, or in an array, which a capture cannot hold."""
    net = Pooled().to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    for step in range(6):
        bad = where if step == BAD_STEP else None
        extra = np.array([bad != "array"], int) if where == "array" else []
        batch = Batch(torch.randn(4, 8).to(DEVICE), [2, int(bad != "list")], extra)
        optimizer.zero_grad()
        (loss := net(batch)[0].square().mean()).backward()
        optimizer.step()
        show(step, loss)


def skips(*bad_steps):
    net = Net(0.0).to(DEVICE)
    optimizer = torch.optim.SGD(net.parameters(), lr=1e-3)
    for step in range(12):
        net.scale.factor = float("inf") if str(step) in bad_steps else 1.0
        loss = net(torch.randn(16, 8).to(DEVICE)).square().mean()
        show(step, loss)
        if loss.isfinite():
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


if __name__ == "__main__":
    main(globals())
