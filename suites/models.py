"""Whole networks, forward and backward, and a few steps of training."""

from __future__ import annotations

import contextlib
from typing import Any, ContextManager

import _networks
import torch
from _networks import gradients
from _releases import compiler_for, is_before, needs
from torch import Tensor, nn
from torch.nn import functional

from goldmatrix import Context, case, skip

FLOATS = ["float32", "bfloat16", "float16"]
LAYOUTS = {"contiguous": torch.contiguous_format, "channels_last": torch.channels_last}


@case(dtypes=FLOATS, params={"mode": ["eval", "train"], "layout": list(LAYOUTS)})
def resnet(t: Context, mode: str, layout: str) -> object:
    net: Any = t.module(_networks.resnet()).train(mode == "train")
    images = t.randn(8, 3, 32, 32).contiguous(memory_format=LAYOUTS[layout])
    return net.to(memory_format=LAYOUTS[layout])(images)


@case(dtypes=FLOATS, params={"layout": list(LAYOUTS)})
def resnet_gradients(t: Context, layout: str) -> object:
    net: Any = t.module(_networks.resnet(smooth=True))
    images = t.randn(8, 3, 32, 32).contiguous(memory_format=LAYOUTS[layout])
    return gradients(net.to(memory_format=LAYOUTS[layout])(images), t.randn(8, 10), net)


@case(dtypes=FLOATS)
def vision_transformer(t: Context) -> object:
    net = t.module(_networks.VisionTransformer())
    return gradients(net(t.randn(4, 3, 32, 32)), t.randn(4, 32), net)


@case(dtypes=FLOATS, params={"tokens": [7, 256]})
def gpt_block(t: Context, tokens: int) -> object:
    net = t.module(_networks.gpt_block())
    return gradients(net(t.randn(2, tokens, 64)), t.randn(2, tokens, 64), net)


def padding(t: Context, *lengths: int) -> Tensor:
    return t.tensor([[place >= length for place in range(max(lengths))] for length in lengths])


def with_gradients_if_smooth(t: Context, y: Tensor, net: nn.Module, activation: str) -> object:
    return y if activation == "relu" else gradients(y, t.randn(y.shape), net)


@case(dtypes=FLOATS, params={"activation": ["relu", "gelu"]})
def encoder_layer(t: Context, activation: str) -> object:
    net = t.module(nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation))
    y = net(t.randn(11, 3, 32), src_key_padding_mask=padding(t, 11, 6, 1))
    return with_gradients_if_smooth(t, y, net, activation)


@case(dtypes=FLOATS, params={"activation": ["relu", "gelu"], "mask": ["padding", "boolean", "additive"]})
def encoder_layer_inference(t: Context, activation: str, mask: str) -> object:
    """Without gradients, it takes a fused path. As many samples as tokens let that mix up the masks."""
    needs("1.9", "batch_first")
    net = t.module(nn.TransformerEncoderLayer(32, 4, 64, 0.0, activation, batch_first=True)).eval()
    x, hidden = t.randn(5, 5, 32), padding(t, 5, 3, 1, 4, 2)
    masks = {"padding": (None, hidden), "boolean": (hidden, None), "additive": (t.randn(5, 5), None)}

    def encoded() -> Any:
        return net(x, *masks[mask])[~hidden]

    return t.alike(plain=encoded, fused=torch.no_grad()(encoded))


@case(dtypes=FLOATS, params={"activation": ["relu", "gelu"]})
def decoder_layer(t: Context, activation: str) -> object:
    net = t.module(nn.TransformerDecoderLayer(32, 4, 64, 0.0, activation))
    future = t.tensor([[key > query for key in range(9)] for query in range(9)])
    y = net(t.randn(9, 3, 32), t.randn(11, 3, 32), future, memory_key_padding_mask=padding(t, 11, 6, 2))
    return with_gradients_if_smooth(t, y, net, activation)


@case(dtypes=FLOATS, params={"layer": [nn.LSTM, nn.GRU], "packed": [False, True]})
def recurrent(t: Context, layer: Any, packed: bool) -> object:
    net, x = t.module(layer(16, 24, num_layers=2, bidirectional=True)), t.randn(12, 3, 16)
    y = net(nn.utils.rnn.pack_padded_sequence(x, [12, 7, 2]))[0].data if packed else net(x)[0]
    return gradients(y, t.randn(y.shape), net)


@case(dtypes=FLOATS)
def diffusion_step(t: Context) -> object:
    """One DDIM step from a noisy latent."""
    net, x = t.module(_networks.UNet()), t.randn(2, 4, 12, 12)
    angles = t.tensor([[0.5], [3.0]]) * t.tensor([2.0**-power for power in range(16)])
    noise = net(x, torch.cat([angles.sin(), angles.cos()], 1))
    return gradients(0.8 * (x - 0.8 * noise) / 0.6 + 0.6 * noise, t.randn(x.shape), net)


def autocast_to(t: Context, dtype: str) -> ContextManager[Any]:
    if dtype == "off":
        return contextlib.nullcontext()
    if dtype == "float16" and t.device.type == "cuda" and is_before("2.2"):
        return torch.cuda.amp.autocast()
    if t.dtype == torch.float64 and is_before("2.2"):
        return contextlib.nullcontext()  # autocast leaves float64 alone
    needs({"bfloat16": "1.10", "float16": "2.2"}[dtype], f"autocast to {dtype} on this device")
    if dtype == "bfloat16" and t.device.type == "cuda" and torch.cuda.get_device_capability(0)[0] < 8:
        skip("this GPU has no bfloat16, which came with Ampere")
    return torch.autocast(t.device.type, dtype=getattr(torch, dtype))


@case(params={"optimiser": ["sgd", "adam"], "autocast": ["off", "bfloat16", "float16"]})
def training(t: Context, optimiser: str, autocast: str) -> object:
    net, losses = t.module(_networks.classifier()), []
    before = {name: weight.detach().clone() for name, weight in net.named_parameters() if weight.dim() > 1}
    # With Adam's usual epsilon, the first step is the sign of a gradient that may be only rounding.
    steps = (
        torch.optim.SGD(net.parameters(), 0.05, momentum=0.9, weight_decay=0.01)
        if optimiser == "sgd"
        else torch.optim.Adam(net.parameters(), 0.01, eps=0.01)
    )
    for _ in range(5):
        steps.zero_grad()
        with autocast_to(t, autocast):
            losses.append(functional.cross_entropy(net(t.randn(16, 3, 6, 6)), t.randint(0, 5, 16)))
        torch.autograd.backward(losses[-1])
        steps.step()
    weights = dict(net.named_parameters())
    outputs = {"losses": torch.stack(losses), **{f"moved.{n}": weights[n] - before[n] for n in before}}
    # The narrow dtype tells a release that has no envelope which fixed tolerance applies.
    return outputs if autocast == "off" else {n: y.to(getattr(torch, autocast)) for n, y in outputs.items()}


@case(timeout=900)
def compiled(t: Context) -> object:
    net, x, incoming = t.module(_networks.gpt_block()), t.randn(2, 19, 64), t.randn(2, 19, 64)
    # fullgraph, or a fault in the compiler would fall back to eager and pass.
    return t.alike(
        eager=lambda: gradients(net(x), incoming, net),
        compiled=lambda: gradients(compiler_for(t)(net, fullgraph=True)(x), incoming, net),
    )
