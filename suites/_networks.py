"""Small networks with the structure of real ones, in layers that every release has."""

from __future__ import annotations

import math
from typing import Any, Callable

import torch
from torch import Tensor, nn
from torch.nn import functional


def gradients(y: Tensor, incoming: Tensor, net: nn.Module) -> dict[str, Tensor]:
    """Biases are left out: before a normalisation or a softmax, their gradient is only rounding error."""
    weights = {name: weight for name, weight in net.named_parameters() if weight.dim() > 1}
    found = torch.autograd.grad(y, list(weights.values()), incoming)
    return {"y": y, **{f"d.{name}": gradient for name, gradient in zip(weights, found)}}


class Residual(nn.Module):
    def __init__(self, *layers: nn.Module, shortcut: nn.Module | None = None) -> None:
        super().__init__()
        self.body, self.shortcut = nn.Sequential(*layers), shortcut or nn.Identity()

    def forward(self, x: Tensor) -> Any:
        return self.shortcut(x) + self.body(x)


def resnet(smooth: bool = False) -> nn.Module:
    """``smooth`` replaces ReLU and max-pool, whose gradients are discontinuous."""
    activation, pool = (nn.SiLU, nn.AvgPool2d) if smooth else (nn.ReLU, nn.MaxPool2d)

    def conv(inward: int, outward: int, size: int, stride: int = 1) -> nn.Module:
        return nn.Sequential(
            nn.Conv2d(inward, outward, size, stride, size // 2, bias=False), nn.BatchNorm2d(outward)
        )

    return nn.Sequential(
        *(conv(3, 16, 7, 2), activation(), pool(3, 2, 1)),
        *(Residual(conv(16, 16, 3), activation(), conv(16, 16, 3)), activation()),
        *(
            Residual(conv(16, 32, 3, 2), activation(), conv(32, 32, 3), shortcut=conv(16, 32, 1, 2)),
            activation(),
        ),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


class Applied(nn.Module):
    def __init__(self, function: Callable[[Tensor], Tensor]) -> None:
        super().__init__()
        self.function = function

    def forward(self, x: Tensor) -> Tensor:
        return self.function(x)


class SelfAttention(nn.Module):
    """Its input is [batch, tokens, width]. It uses the fused kernel if this torch has one."""

    def __init__(self, width: int, heads: int, causal: bool = False) -> None:
        super().__init__()
        self.heads, self.causal = heads, causal
        self.qkv, self.out = nn.Linear(width, 3 * width), nn.Linear(width, width)

    def forward(self, x: Tensor) -> Any:
        q, k, v = (
            part.unflatten(2, (self.heads, x.shape[2] // self.heads)) for part in self.qkv(x).chunk(3, 2)
        )
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        if hasattr(functional, "scaled_dot_product_attention"):
            y = functional.scaled_dot_product_attention(q, k, v, is_causal=self.causal)
        else:
            scores = q @ k.transpose(2, 3) / math.sqrt(q.shape[3])
            future = scores.new_ones(scores.shape[2:], dtype=torch.bool).triu(1) & self.causal
            y = scores.masked_fill(future, -math.inf).softmax(3) @ v
        return self.out(y.transpose(1, 2).flatten(2))


def block(width: int, activation: nn.Module, causal: bool) -> nn.Module:
    return nn.Sequential(
        Residual(nn.LayerNorm(width), SelfAttention(width, 4, causal)),
        Residual(nn.LayerNorm(width), nn.Linear(width, 4 * width), activation, nn.Linear(4 * width, width)),
    )


def gpt_block(width: int = 64) -> nn.Module:
    return block(width, nn.GELU(), causal=True)


class VisionTransformer(nn.Module):
    """CLIP's image encoder, for images of 32 by 32."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.patches = nn.Conv2d(3, width, 8, 8, bias=False)
        self.summary, self.positions = nn.Parameter(torch.zeros(width)), nn.Parameter(torch.zeros(17, width))
        quick_gelu = Applied(lambda x: x * torch.sigmoid(1.702 * x))
        self.body = nn.Sequential(nn.LayerNorm(width), *(block(width, quick_gelu, False) for _ in range(2)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 32, bias=False))

    def forward(self, images: Tensor) -> Any:
        tokens = [self.summary.expand(len(images), 1, -1), self.patches(images).flatten(2).transpose(1, 2)]
        return self.head(self.body(torch.cat(tokens, 1) + self.positions)[:, 0])


class UNet(nn.Module):
    """Predicts the noise in a latent of 4 channels, given the step's embedding of 32 values."""

    def __init__(self) -> None:
        super().__init__()

        def conv(inward: int, outward: int, stride: int = 1) -> nn.Module:
            return nn.Sequential(nn.GroupNorm(4, inward), nn.SiLU(), nn.Conv2d(inward, outward, 3, stride, 1))

        self.step = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32))
        self.first, self.down = nn.Conv2d(4, 16, 3, padding=1), conv(16, 32, 2)
        self.middle, self.attention = Residual(conv(32, 32)), Residual(SelfAttention(32, 2))
        self.up = nn.Sequential(nn.Upsample(scale_factor=2), conv(32, 16))
        self.last = conv(32, 4)

    def forward(self, x: Tensor, step: Tensor) -> Any:
        skipped = self.first(x)
        x = self.middle(self.down(skipped) + self.step(step)[:, :, None, None])
        x = self.attention(x.flatten(2).transpose(1, 2)).transpose(1, 2).reshape(x.shape)
        return self.last(torch.cat([self.up(x), skipped], 1))


def classifier(normalised: bool = False) -> nn.Module:
    """For images of 3 by 6 by 6, into 5 classes."""
    norm = nn.BatchNorm2d(8) if normalised else nn.Identity()
    first = nn.Conv2d(3, 8, 3, bias=not normalised)
    return nn.Sequential(
        first, norm, nn.Tanh(), nn.Flatten(), nn.Linear(128, 16), nn.Tanh(), nn.Linear(16, 5)
    )
