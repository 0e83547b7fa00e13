"""A training job that knows nothing of finitewatch, and overflows float16.

finitewatch run -- python examples/overflow.py
finitewatch run --deep -- python examples/overflow.py
"""

import torch
from torch import nn


class Gate(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.score = nn.Linear(width, width)

    def forward(self, x):
        weights = self.score(x).exp()  # a softmax by hand, without subtracting the maximum
        return x * weights / weights.sum(-1, keepdim=True)


class Model(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.gates = nn.Sequential(Gate(width), Gate(width))
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        return self.head(self.gates(x))


torch.manual_seed(0)
model = Model()
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
for step in range(10):
    x = torch.randn(64, 32) * (1 + step)  # the data drifts
    optimizer.zero_grad()
    with torch.autocast("cpu", torch.float16):
        loss = nn.functional.mse_loss(model(x), x[:, :1])
    loss.backward()
    optimizer.step()
    print(f"step {step} loss {loss.item():.3f}")
