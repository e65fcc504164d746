"""The cases on which the judge is measured. TRIAL names a file that says how to alter their operators."""

import functools
import json
import math
import os
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional

from goldmatrix import case, skip

PLAN = json.loads(Path(os.environ["TRIAL"]).read_text()) if "TRIAL" in os.environ else None
EVERY_INPUT = ("random", "positive", "constant")
# A normalisation leaves nothing of a constant.
VARIED = EVERY_INPUT[:2]
KINDS = []


def trial(inputs=EVERY_INPUT, dtypes=("float32", "bfloat16", "float16")):
    def declare(function):
        KINDS.append(function.__name__)

        @functools.wraps(function)
        def altered(t, values):
            if PLAN is None or t.dtype == torch.float64:
                return function(t, values)
            import _alterations

            case_id = f"trial::{function.__name__}[{str(t.dtype)[6:]},values={values}]"
            strength = PLAN["strengths"].get(case_id) or skip("it is not in the plan")
            with _alterations.Altered(PLAN["name"], strength) as mode:
                outputs = function(t, values)
            return outputs if mode.calls else skip("it has no such operator")

        return case(dtypes=dtypes, params={"values": inputs})(altered)

    return declare


def draw(t, values, *shape, size=1.0):
    if values == "constant":
        return t.tensor(torch.full(shape, 0.7 * size).numpy())
    return t.rand(*shape, high=size) if values == "positive" else t.randn(*shape, std=size)


def with_gradients(t, y, **inputs):
    gradients = torch.autograd.grad(y, list(inputs.values()), t.randn(y.shape))
    return {"y": y, **{f"d{name}": gradient for name, gradient in zip(inputs, gradients)}}


# The judge may be tuned on these.


@trial()
def matmul(t, values):
    return draw(t, values, 24, 256) @ draw(t, values, 256, 20)


@trial()
def conv2d(t, values):
    x, weight = draw(t, values, 2, 8, 10, 10), draw(t, values, 8, 8, 3, 3, size=0.125)
    y = functional.conv2d(x.requires_grad_(), weight.requires_grad_(), padding=1)
    return with_gradients(t, y, x=x, weight=weight)


@trial()
def row_sums(t, values):
    return draw(t, values, 48, 1000).sum(1)


@trial(VARIED)
def layer_norm(t, values):
    x = draw(t, values, 12, 96).requires_grad_()
    return with_gradients(t, t.module(nn.LayerNorm(96))(x), x=x)


@trial(VARIED, ["float32", "bfloat16"])
def relative_exp(t, values):
    return draw(t, values, 20, 33, size=8).exp()


@trial()
def deep_mlp(t, values):
    net = t.module(nn.Sequential(*(part for _ in range(8) for part in (nn.Linear(48, 48), nn.GELU()))))
    return with_gradients(t, net(draw(t, values, 16, 48)), first=net[0].weight, last=net[-2].weight)


def attend(q, k, v):
    future = torch.full((q.shape[-2],) * 2, -math.inf).triu(1).to(q.dtype)
    return (q @ k.transpose(-1, -2) / math.sqrt(q.shape[-1]) + future).softmax(-1) @ v


@trial(VARIED)
def attention(t, values):
    q, k, v = (draw(t, values, 3, 24, 16).requires_grad_() for _ in range(3))
    return with_gradients(t, attend(q, k, v), q=q, v=v)


@trial()
def long_product(t, values):
    return draw(t, values, 8, 4096, size=0.25) @ draw(t, values, 4096, 8, size=0.25)


@trial()
def gradient_of_a_mean(t, values):
    layer, x = t.module(nn.Linear(24, 16)), draw(t, values, 600, 24)
    y = layer(x)
    return {"y": y[:40], "dweight": torch.autograd.grad(y.mean(0).sum(), layer.weight)[0]}


@trial()
def strided_conv1d(t, values):
    return functional.conv1d(draw(t, values, 3, 32, 61), draw(t, values, 12, 32, 5, size=0.125), stride=2)


@trial()
def pooled_features(t, values):
    return draw(t, values, 6, 10, 196).mean(2) @ t.randn(10, 12)


@trial(VARIED)
def batch_norm(t, values):
    x = draw(t, values, 6, 5, 7, 7).requires_grad_()
    return with_gradients(t, t.module(nn.BatchNorm2d(5))(x), x=x)


@trial(VARIED, ["float32", "bfloat16"])
def relative_softmax(t, values):
    return draw(t, values, 10, 67, size=6).softmax(1)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(24), nn.Linear(24, 72)
        self.mlp = nn.Sequential(nn.LayerNorm(24), nn.Linear(24, 48), nn.GELU(), nn.Linear(48, 24))

    def forward(self, x):
        x = x + attend(*self.qkv(self.norm(x)).chunk(3, -1))
        return x + self.mlp(x)


@trial(VARIED)
def transformer(t, values):
    net = t.module(nn.Sequential(*(Block() for _ in range(6))))
    return with_gradients(t, net(draw(t, values, 2, 12, 24)), qkv=net[0].qkv.weight)


@trial(["random"], ["float32", "bfloat16"])
def relu_resnet(t, values):
    def layer():
        return nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, bias=False), nn.BatchNorm2d(8))

    first, layers = t.module(nn.Conv2d(3, 8, 3, padding=1)), [t.module(layer()) for _ in range(12)]
    x = functional.max_pool2d(first(draw(t, values, 4, 3, 12, 12)).relu(), 2)
    for inner, outer in zip(layers[::2], layers[1::2]):
        x = (x + outer(inner(x).relu())).relu()
    return with_gradients(t, x.mean((2, 3)), first=first.weight, middle=layers[6][0].weight)


@trial()
def batched_product(t, values):
    return draw(t, values, 3, 10, 700, size=0.5) @ draw(t, values, 3, 700, 9, size=0.25)


@trial()
def pointwise_convolution(t, values):
    x, weight = draw(t, values, 2, 64, 6, 6), draw(t, values, 12, 64, 1, 1, size=0.25)
    y = functional.conv2d(x.requires_grad_(), weight.requires_grad_())
    return with_gradients(t, y, x=x, weight=weight)


@trial()
def column_means(t, values):
    return draw(t, values, 520, 36, size=3).mean(0)


@trial(VARIED)
def rms_norm(t, values):
    x = draw(t, values, 14, 80).requires_grad_()
    return with_gradients(t, x * (x.square().mean(1, keepdim=True) + 1e-6).rsqrt() * t.randn(80), x=x)


@trial(VARIED, ["float32", "bfloat16"])
def relative_classifier(t, values):
    return t.module(nn.Linear(40, 30))(draw(t, values, 12, 40, size=4)).softmax(1)


@trial(VARIED)
def recurrence(t, values):
    gate, update, state = t.module(nn.Linear(40, 20)), t.module(nn.Linear(40, 20)), t.randn(6, 20)
    for x in draw(t, values, 10, 6, 20):
        both = torch.cat([x, state], 1)
        state = state + gate(both).sigmoid() * (update(both).tanh() - state)
    return with_gradients(t, state, gate=gate.weight)


@trial()
def smooth_convnet(t, values):
    layers = [nn.Conv2d(6, 6, 3, stride, 1) for stride in (1, 2, 1, 2, 1)]
    net = t.module(nn.Sequential(*(part for layer in layers for part in (layer, nn.GELU()))))
    return with_gradients(t, net(draw(t, values, 2, 6, 12, 12)), first=net[0].weight)


@trial(["random"], ["float32", "bfloat16"])
def relu_mlp(t, values):
    parts = (part for _ in range(9) for part in (nn.Linear(40, 40), nn.LayerNorm(40), nn.ReLU()))
    net = t.module(nn.Sequential(*parts))
    return with_gradients(t, net(draw(t, values, 20, 40)), first=net[0].weight, middle=net[12].weight)


@trial()
def two_products(t, values):
    return (draw(t, values, 20, 96, size=0.5) @ draw(t, values, 96, 28, size=0.25)) @ t.randn(
        28, 12, std=0.25
    )


@trial()
def gated_layer(t, values):
    gate, up, down = (t.module(nn.Linear(*sizes)) for sizes in ((32, 72), (32, 72), (72, 32)))
    x = draw(t, values, 18, 32).requires_grad_()
    return with_gradients(t, down(functional.gelu(gate(x)) * up(x)), x=x, up=up.weight)


@trial()
def patch_embedding(t, values):
    patches = t.module(nn.Conv2d(3, 16, 4, stride=4))(draw(t, values, 2, 3, 20, 20))
    return patches.flatten(2).transpose(1, 2) + t.randn(25, 16, std=0.1)


@trial()
def wide_filter(t, values):
    return functional.conv2d(
        draw(t, values, 1, 5, 14, 14), draw(t, values, 6, 5, 5, 5, size=0.125), padding=2
    )


@trial()
def covariance(t, values):
    x = draw(t, values, 300, 18) + t.randn(18, std=0.5)
    return {"mean": x.mean(0), "moments": x.t() @ x / 300}


@trial(VARIED)
def cross_attention(t, values):
    queries, memory = draw(t, values, 2, 9, 20), draw(t, values, 2, 45, 20)
    keys, contents = (t.module(nn.Linear(20, 20))(memory) for _ in range(2))
    return (queries @ keys.transpose(1, 2) / 4).softmax(-1) @ contents


@trial(VARIED)
def normalised_residual(t, values):
    x, layer, norm = draw(t, values, 22, 56), t.module(nn.Linear(56, 56)), t.module(nn.LayerNorm(56))
    return with_gradients(t, norm(x + layer(x)), weight=layer.weight)


@trial(VARIED)
def squeeze_and_excite(t, values):
    x = t.module(nn.BatchNorm2d(12))(draw(t, values, 3, 12, 6, 6))
    return x * t.module(nn.Linear(12, 12))(x.mean((2, 3))).sigmoid()[..., None, None]


@trial(VARIED, ["float32", "bfloat16"])
def relative_gaussian_kernel(t, values):
    a, b = draw(t, values, 16, 1, 24), draw(t, values, 1, 15, 24)
    return (-(a - b).square().sum(2) / 8).exp()


@trial(["random"], ["float32", "bfloat16"])
def relu_classifier(t, values):
    parts = nn.Conv2d(3, 6, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten(), nn.Linear(96, 24), nn.ReLU()
    net = t.module(nn.Sequential(*parts, nn.Linear(24, 10)))
    return with_gradients(t, net(draw(t, values, 8, 3, 10, 10)), hidden=net[4].weight)


TUNING = tuple(KINDS)

# These are held out. If you tune the judge after reading their figures, move them up and write new ones.


@trial()
def low_rank_update(t, values):
    x, layer = draw(t, values, 15, 120), t.module(nn.Linear(120, 26))
    return layer(x) + x @ t.randn(120, 4, std=0.1) @ t.randn(4, 26, std=0.5)


@trial()
def autoencoder(t, values):
    net = t.module(
        nn.Sequential(nn.Linear(50, 14), nn.GELU(), nn.Linear(14, 14), nn.Tanh(), nn.Linear(14, 50))
    )
    return with_gradients(t, net(draw(t, values, 21, 50)), encoder=net[0].weight, decoder=net[4].weight)


@trial()
def image_stem(t, values):
    x = draw(t, values, 1, 2, 19, 19).requires_grad_()
    return with_gradients(t, functional.gelu(t.module(nn.Conv2d(2, 7, 3, padding=1))(x)), x=x)


@trial()
def causal_conv1d(t, values):
    first, second = t.module(nn.Conv1d(10, 14, 4, padding=3)), t.module(nn.Conv1d(14, 6, 1))
    return second(first(draw(t, values, 2, 10, 40))[..., :40].tanh())


@trial()
def weighted_average(t, values):
    x, weights = draw(t, values, 4, 210, 15), t.rand(4, 210, 1)
    return (x * weights).sum(1) / weights.sum(1)


@trial(VARIED)
def mixture_of_experts(t, values):
    x, router = draw(t, values, 17, 28), t.module(nn.Linear(28, 5))
    experts = x.expand(5, 17, 28) @ t.randn(5, 28, 16, std=0.2)
    return with_gradients(t, (router(x).softmax(1).t()[..., None] * experts).sum(0), router=router.weight)


@trial(VARIED)
def mixer(t, values):
    norm, tokens, channels = (t.module(m) for m in (nn.LayerNorm(30), nn.Linear(14, 14), nn.Linear(30, 30)))
    x = draw(t, values, 2, 14, 30)
    x = x + tokens(norm(x).transpose(1, 2)).transpose(1, 2)
    return x + functional.gelu(channels(norm(x)))


@trial(VARIED)
def downsampling(t, values):
    net = t.module(nn.Sequential(nn.Conv2d(4, 10, 3, 2, 1), nn.BatchNorm2d(10), nn.GELU()))
    return with_gradients(t, net(draw(t, values, 3, 4, 11, 11)), weight=net[0].weight)


@trial(VARIED, ["float32", "bfloat16"])
def relative_similarities(t, values):
    a, b = draw(t, values, 13, 36), draw(t, values, 22, 36)
    return (a @ b.t() / 2).softmax(0)


@trial(["random"], ["float32", "bfloat16"])
def relu_bottleneck(t, values):
    parts = nn.Conv2d(12, 4, 1), nn.ReLU(), nn.Conv2d(4, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 12, 1)
    net, x = t.module(nn.Sequential(*parts)), draw(t, values, 2, 12, 8, 8)
    return with_gradients(t, (x + net(x)).relu(), middle=net[2].weight)
