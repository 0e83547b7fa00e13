"""A training step with a convolution, matmuls, attention and a norm, eager or as a CUDA graph."""

from collections.abc import Callable

import torch
from torch import nn
from torch.nn import functional

BATCH, CHANNELS, SIDE, WIDTH, HEADS = 8, 16, 16, 128, 2
MODES = ("eager", "graph")


class TinyModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.conv = nn.Conv2d(CHANNELS, WIDTH, kernel_size=3, padding=1, bias=False)
        self.norm = nn.LayerNorm(WIDTH)
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        tokens = self.norm(self.conv(images).flatten(2).transpose(1, 2))
        heads = self.qkv(tokens).view(BATCH, SIDE * SIDE, 3 * HEADS, -1).transpose(1, 2)
        return functional.scaled_dot_product_attention(*heads.chunk(3, dim=1))


def capture(work: Callable[[], object]) -> torch.cuda.CUDAGraph:
    # Libraries allocate on first use, which is not allowed during capture.
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph


def build_step(mode: str) -> Callable[[], None]:
    """Return a warmed-up bf16 forward and backward pass that waits for the GPU."""
    torch.manual_seed(0)
    model = TinyModel().to("cuda", torch.bfloat16)
    images = torch.randn(BATCH, CHANNELS, SIDE, SIDE, device="cuda", dtype=torch.bfloat16)
    images.requires_grad_()
    leaves = [images, *model.parameters()]

    def forward_backward() -> None:
        torch.autograd.grad(model(images).sum(), leaves)

    launch = capture(forward_backward).replay if mode == "graph" else forward_backward

    # The default argument keeps alive the tensors whose addresses the graph holds.
    def step(_owner: object = forward_backward) -> None:
        launch()
        torch.cuda.synchronize()

    for _ in range(20):
        step()
    return step
