"""A suite: a 12-layer transformer. PLANTED, such as "7 scale", puts a fault in one layer's float32 path."""

import os

import torch
from torch import nn

from goldmatrix import case

LAYER, _, KIND = os.environ.get("PLANTED", "").partition(" ")


def one_element(y):
    y[0, 1, 2] += 0.05
    return y


def last_row(y):
    y[:, -1] = 0
    return y


# Faults in a module's own code: the module, and what becomes of its output.
IN_MODULES = {
    "scale": ("up", lambda y: y * 1.001),
    "element": ("down", one_element),
    "row": ("qkv", last_row),
    "half": ("out", lambda y: y.half().float()),
    "nan": ("activation", lambda y: y.sqrt()),
}
# Faults in a kernel: the operator, and what it gives.
IN_KERNELS = {
    "tail": ("addmm", lambda op, c, a, b: op(c, a[:, :-1], b[:-1])),
    "epsilon": ("native_layer_norm", lambda op, *args: op(*args[:-1], 1e-3)),
    "tf32": ("bmm", lambda op, a, b: op(a.half().float(), b.half().float())),
    "mask": ("_softmax", lambda op, x, *args: op(x.masked_fill(x.isinf(), -5), *args)),
    "approximation": ("gelu", lambda op, x: op(x, approximate="tanh")),
}


def faulty_kernel():
    from torch.utils._python_dispatch import TorchDispatchMode

    class Faulty(TorchDispatchMode):
        active = False

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            name, wrong = IN_KERNELS[KIND]
            if self.active and op.overloadpacket.__name__ == name and args[0].dtype == torch.float32:
                return wrong(op, *args)
            return op(*args, **(kwargs or {}))

        @classmethod
        def _should_skip_dynamo(cls):
            return False

    # Entered before any case runs, so it lies below everything, where a kernel does.
    return Faulty().__enter__()


KERNEL = faulty_kernel() if KIND in IN_KERNELS else None


class Layer(nn.Module):
    def __init__(self, planted):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)
        self.up, self.activation, self.down = nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16)
        self.planted = planted
        if planted and KIND in IN_MODULES:
            name, change = IN_MODULES[KIND]
            getattr(self, name).register_forward_hook(
                lambda _, x, y: y if y.dtype == torch.float64 else change(y)
            )

    def forward(self, x):
        if KERNEL:
            KERNEL.active = self.planted
        q, k, v = self.qkv(self.norm(x)).chunk(3, -1)
        scores = (q @ k.transpose(1, 2) / 4).masked_fill(torch.ones(6, 6).triu(1).bool(), -float("inf"))
        x = x + self.out(scores.softmax(-1) @ v)
        return x + self.down(self.activation(self.up(x))) / 4


class Transformer(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(Layer(str(number) == LAYER) for number in range(12)))

    def forward(self, x):
        return self.layers(x)


@case
def transformer(t):
    return t.module(Transformer())(t.randn(2, 6, 16))
