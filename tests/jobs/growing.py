"""Healthy jobs that learn, steady ones in which one layer grows, and one that diverges."""

import math

import torch
import torch.nn.functional as F
from parts import DEVICE, main, show
from torch import nn

WIDTH, TOKENS = 32, 16


class Gain(nn.Module):
    gain = 1.0

    def forward(self, x):
        return x * self.gain


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)
        self.up, self.gain, self.down = nn.Linear(WIDTH, 64), Gain(), nn.Linear(64, WIDTH)
        self.inner_norm = nn.LayerNorm(64)

    def forward(self, x):
        x = x + F.scaled_dot_product_attention(*self.qkv(self.norm(x)).chunk(3, -1), is_causal=True)
        return x + self.down(F.gelu(self.inner_norm(self.gain(self.up(x)))))


class Model(nn.Module):
    def __init__(self, init):
        super().__init__()
        self.embed, self.blocks = nn.Embedding(TOKENS, WIDTH), nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, TOKENS)
        for weight in self.parameters() if init == "small" else ():
            nn.init.normal_(weight, std=0.02) if weight.dim() > 1 else None
        if init == "zero":
            for layer in (self.head, *(block.down for block in self.blocks)):
                nn.init.zeros_(layer.weight), nn.init.zeros_(layer.bias)

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def run(model, optimizer, dtype, steps, warm_up, before_step, noise):
    def factor(step):
        return min((step + 1) / warm_up, 0.55 + 0.45 * math.cos(math.pi * step / steps))

    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, factor)
    scaler = torch.amp.GradScaler(DEVICE, growth_interval=50, enabled=dtype is torch.float16)
    for step in range(steps):
        before_step(step)
        tokens = torch.randint(TOKENS, (4, 8)).to(DEVICE)
        labels = tokens.where(torch.rand(4, 8).to(DEVICE) >= noise, tokens.flip(0)) * 5 % TOKENS
        optimizer.zero_grad()
        with torch.autocast(DEVICE, dtype):
            loss = F.cross_entropy(model(tokens).flatten(0, 1).float(), labels.flatten())
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        schedule.step()
    show(steps, loss)


def healthy(init, optimizer, rate, warm_up, noise, seed="0"):
    torch.manual_seed(int(seed))
    model = Model(init).to(DEVICE)
    options = {"momentum": 0.9} if optimizer == "SGD" else {}
    optimizer = getattr(torch.optim, optimizer)(model.parameters(), lr=float(rate), **options)
    run(model, optimizer, torch.float16, 500, int(warm_up), lambda _: None, float(noise))


def grows(what, percent, start="60", seed="0"):
    """Stops when the layer has grown 19-fold."""
    torch.manual_seed(int(seed))
    model, factor, start = Model("default").to(DEVICE), 1 + float(percent) / 100, int(start)
    block, hooked = model.blocks[1], Gain()
    if what == "output":
        block.up.register_forward_hook(lambda _module, _inputs, output: output * hooked.gain)

    def before_step(step):
        if step >= start and what == "weight":
            block.qkv.weight.data *= factor
        elif step >= start:
            (block.gain if what == "module" else hooked).gain *= factor

    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    steps = start + int(math.log(19) / math.log(factor))
    run(model, optimizer, torch.bfloat16, steps, 1, before_step, 0.5)


def unfreezes():
    """A layer that starts near 0, as an adapter does, is trained from step 40."""
    model = Model("default").to(DEVICE)
    layer = model.blocks[1].down.requires_grad_(False)
    nn.init.normal_(layer.weight, std=1e-5), nn.init.zeros_(layer.bias)
    optimizer = torch.optim.AdamW(layer.parameters(), lr=1e-2)
    run(model, optimizer, torch.bfloat16, 90, 1, lambda step: layer.requires_grad_(step >= 40), 0.9)


def diverges():
    """Prints each step's loss, which is negative, and its gradient norm."""
    model = Model("default").to(DEVICE)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(22):
        model.blocks[0].gain.gain = math.inf if step == 20 else 1.0
        optimizer.zero_grad()
        loss = model(torch.randint(TOKENS, (4, 8)).to(DEVICE)).square().mean() - 5
        loss.backward()
        norm = torch.cat([weight.grad.flatten() for weight in model.parameters()]).norm()
        optimizer.step()
        print(loss.item(), norm.item())


if __name__ == "__main__":
    main(globals())
