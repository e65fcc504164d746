"""Plants faults in the worker's torch, in float64 too. They are of kinds that real builds have had."""

import sys


def install():
    import torch
    from torch.nn import functional

    def replace(owner, name):
        def decorate(faulty):
            right = getattr(owner, name)
            setattr(owner, name, lambda *args, **kwargs: faulty(right, *args, **kwargs))

        return decorate

    @replace(torch, "cosh")
    def one_wrong_element_in_a_large_tensor(right, x, **kwargs):
        y = right(x, **kwargs)
        if y.numel() > 30_000 and not y.requires_grad:
            y[1, 3, 17, 29] *= 1.01
        return y

    @replace(torch, "ceil")
    def takes_out_for_contiguous(right, x, out=None):
        if out is None:
            return right(x)
        return out.as_strided([x.numel()], [1]).copy_(right(x).flatten())

    @replace(torch, "floor")
    def writes_into_its_input(right, x, **kwargs):
        return right(x.floor_() if x.is_contiguous() and not x.requires_grad else x, **kwargs)

    @replace(functional, "hardtanh")
    def swallows_nan_in_its_scalar_loop(right, x, **kwargs):
        y = right(x, **kwargs)
        return y.nan_to_num_(0.0) if x.numel() < 16 and not x.requires_grad else y

    @replace(functional, "softsign")
    def takes_the_incoming_gradient_for_contiguous(right, x):
        y = right(x)
        if y.requires_grad:
            y.register_hook(lambda g: g.flatten().sort()[0].view(g.shape) if not g.is_contiguous() else g)
        return y

    @replace(torch, "dot")
    def sums_halves_in_halves(right, a, b):
        if a.dtype != torch.bfloat16:
            return right(a, b)
        return sum(a * b, a.new_zeros(()))

    @replace(functional, "layer_norm")
    def leaks_between_samples(right, x, *args, **kwargs):
        y = right(x, *args, **kwargs)
        return y + 1e-3 * (y.mean(0) - y)


if sys.orig_argv[1].endswith("main.py"):
    install()
