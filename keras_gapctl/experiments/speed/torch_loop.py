"""The PyTorch baseline: the same nets, in a plain eager loop."""

import time
from collections.abc import Callable

import keras
import numpy as np
import torch
from keras import layers
from torch import nn


def build_torch_timer(
    players: tuple[keras.Model, keras.Model], data: np.ndarray, batch_size: int, wasserstein: bool
) -> Callable[[int], float]:
    """Returns a function that trains for a number of steps and returns their duration."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    generator, discriminator = (_translate_model(player).to(device) for player in players)
    optimizers = [
        torch.optim.Adam(n.parameters(), 2e-4, (0.5, 0.999)) for n in (discriminator, generator)
    ]
    samples = torch.tensor(np.moveaxis(data, -1, 1)).contiguous()
    latent, softplus = players[0].input_shape[-1], nn.functional.softplus

    def update_weights(optimizer: torch.optim.Optimizer, loss: torch.Tensor) -> None:
        optimizer.zero_grad()
        loss.backward(inputs=optimizer.param_groups[0]["params"])
        optimizer.step()

    def time_steps(steps: int) -> float:
        start = time.perf_counter()
        for _ in range(steps):
            real = samples[torch.randint(len(samples), (batch_size,))].to(device)
            fake = generator(torch.randn(batch_size, latent, device=device))
            on_real, on_fake = discriminator(real), discriminator(fake.detach())
            if wasserstein:
                alpha = torch.rand(batch_size, *[1] * (real.ndim - 1), device=device)
                mix = torch.lerp(real, fake.detach(), alpha).requires_grad_()
                (gradient,) = torch.autograd.grad(discriminator(mix).sum(), mix, create_graph=True)
                penalty = (gradient.flatten(1).norm(dim=1) - 1).square().mean()
                update_weights(optimizers[0], (on_fake - on_real).mean() + 10 * penalty)
            else:
                update_weights(optimizers[0], (softplus(-on_real) + softplus(on_fake)).mean())
            logits = discriminator(fake)
            loss = (-logits if wasserstein else softplus(-logits)).mean()
            update_weights(optimizers[1], loss)
        loss.item()
        return time.perf_counter() - start

    return time_steps


class _ChannelNorm(nn.LayerNorm):
    def forward(self, images: torch.Tensor) -> torch.Tensor:
        return super().forward(images.movedim(1, -1)).movedim(-1, 1)


def _translate_model(model: keras.Model) -> nn.Sequential:
    modules = []
    for layer in model.layers[1:]:
        modules.append(_translate_layer(layer, layer.input.shape))
        if getattr(layer, "activation", None) is keras.activations.tanh:
            modules.append(nn.Tanh())
    return nn.Sequential(*modules)


def _translate_layer(layer: keras.Layer, shape: tuple[int, ...]) -> nn.Module:
    channels = shape[-1]
    match layer:
        case layers.Dense():
            return nn.Linear(channels, layer.units)
        case layers.Conv2D():
            return nn.Conv2d(channels, layer.filters, 4, 2, 1)
        case layers.Conv2DTranspose():
            return nn.ConvTranspose2d(channels, layer.filters, 4, 2, 1)
        case layers.SpectralNormalization():
            return nn.utils.spectral_norm(_translate_layer(layer.layer, shape))
        case layers.BatchNormalization():
            return nn.BatchNorm1d(channels) if len(shape) == 2 else nn.BatchNorm2d(channels)
        case layers.LayerNormalization():
            return _ChannelNorm(channels)
        case layers.LeakyReLU():
            return nn.LeakyReLU(layer.negative_slope)
        case layers.ReLU():
            return nn.ReLU()
        case layers.Activation():  # `_translate_model` appends its tanh
            return nn.Identity()
        case layers.Dropout():
            return nn.Dropout(layer.rate)
        case layers.Flatten():
            return nn.Flatten()
        case layers.Reshape():
            return nn.Unflatten(1, (layer.target_shape[-1], *layer.target_shape[:-1]))
    raise ValueError(f"No PyTorch equivalent for {type(layer).__name__}.")
