"""The state of PyTorch's default generators."""

from collections.abc import Mapping

import torch


def torch_states() -> dict[str, torch.Tensor]:
    """The CPU's generator state, and the current GPU's unless a CUDA graph is being captured."""
    states = {"cpu": torch.get_rng_state()}
    if torch.cuda._initialized and not torch.cuda.is_current_stream_capturing():
        states["cuda"] = torch.cuda.get_rng_state()
    return states


def set_torch_states(states: Mapping[str, torch.Tensor]) -> None:
    torch.set_rng_state(states["cpu"])
    if "cuda" in states and torch.cuda._initialized:
        torch.cuda.set_rng_state(states["cuda"])
