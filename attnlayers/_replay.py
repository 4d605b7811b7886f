"""Makes dropout draw the same again when a backward pass recomputes attention."""

import contextlib
from collections.abc import Iterator

import torch
from torch import Tensor


def draw_seed() -> Tensor:
    """On the CPU, so that reading it waits for no device."""
    return torch.randint(2**62, (), device="cpu")


@contextlib.contextmanager
def drawing_from(seed: Tensor | None, device: torch.device) -> Iterator[None]:
    """Draws on `device` follow `seed`, if there is one, as do further seeds. The generators then go on as before."""
    if seed is None:
        yield
        return
    generators = [torch.default_generator]
    if device.type != "cpu":
        generators.append(torch.get_device_module(device).default_generators[device.index])
    states = [generator.get_state() for generator in generators]
    try:
        for generator in generators:
            generator.manual_seed(int(seed))
        yield
    finally:
        for generator, state in zip(generators, states, strict=True):
            generator.set_state(state)
