"""Breaks the worker's torch below its Python API, in the ways that BROKEN lists."""

import os
import sys


def install(ways):
    import numpy
    import torch

    global library  # its kernels last as long as it does
    library = torch.library.Library("aten", "IMPL")

    def change(name, spoil):
        right = torch.library.get_kernel(f"aten::{name}", "CPU")

        def wrong(keys, *args, **kwargs):
            return spoil(right.call_boxed(keys, *args, **kwargs), *args)

        library.impl(name, wrong, "CPU", with_keyset=True)

    def without_a_term(y, a, b):
        is_hit = a.dtype == torch.float64 and a.shape[1] > 64
        return y - a[:, -1:] * b[-1:] if is_hit else y

    if "gradients" in ways:
        for name in ("threshold_backward", "silu_backward", "max_pool2d_with_indices_backward"):
            change(name, lambda y, *_: y / 2)
    if "threads" in ways:
        for name in ("gelu", "_softmax"):
            change(name, lambda y, *_: y * 1.01 if y.numel() > 32_768 else y)
    if "gemm" in ways:
        change("mm", lambda y, a, b: y * 1.01 if y.numel() * a.shape[1] >= 2e7 else y)
    if "dgemm" in ways:
        change("mm", without_a_term)
    if "lapack" in ways:
        inverse = numpy.linalg.inv
        numpy.linalg.inv = lambda a: inverse(a) * 1.001
    if "denormals" in ways:
        torch.set_flush_denormal(True)
    if "ranks" in ways:

        def refuse(*_):
            raise RuntimeError("no transport is compiled in")

        torch.distributed.init_process_group = refuse
    if "old_fault" in ways:
        change("softshrink", lambda y, *_: y.nan_to_num(0.0))
    if "no_kernel" in ways:

        def lacking(y, *_):
            if y.dtype == torch.bfloat16:
                raise RuntimeError("\"cosh\" not implemented for 'BFloat16'")
            return y

        change("cosh", lacking)
    if "cosh" in ways:
        change("cosh", lambda y, *_: y * float(os.environ["GAIN"]))
    if "mended" in ways:
        bag = torch.nn.functional.embedding_bag

        def mended(index, table, *args, scale_grad_by_freq=False, **kwargs):
            if not scale_grad_by_freq:
                return bag(index, table, *args, **kwargs)
            return torch.nn.functional.embedding(index, table, scale_grad_by_freq=True).sum(1)

        torch.nn.functional.embedding_bag = mended
    if "future" in ways:
        torch.__version__ = type(torch.__version__)("2.13.99")


if any("main.py" in word or "multiprocessing" in word for word in sys.orig_argv):
    install(os.environ.get("BROKEN", "").split())
