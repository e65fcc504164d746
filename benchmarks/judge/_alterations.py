"""Other honest ways to compute an operator, and faulty ones. Each takes the operator and its arguments."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_map_only

PRODUCTS, SUMS, NORMS = {"mm", "addmm", "bmm"}, {"sum", "mean"}, {"native_layer_norm", "native_batch_norm"}
LINEAR = {*PRODUCTS, "convolution"}
ANY = {*LINEAR, *SUMS, *NORMS, "_softmax", "exp"}
HONEST, FAULTS = {}, {}


def honest(operators):
    return lambda function: HONEST.setdefault(function.__name__, (operators, function))[1]


def fault(operators):
    return lambda function: FAULTS.setdefault(function.__name__, (operators, function))[1]


class Altered(TorchDispatchMode):
    """A fault is computed in float64, and ``strength`` times its error is added to the honest result."""

    def __init__(self, name, strength):
        super().__init__()
        self.is_fault, self.strength, self.calls = name in FAULTS, strength, 0
        self.operators, self.function = {**HONEST, **FAULTS}[name]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if name_of(op) not in self.operators or kwargs:
            return result
        if self.is_fault:
            with _disable_current_modes():
                wide = tree_map_only(torch.Tensor, lambda x: x.to(torch.float64, copy=True), args)
                wrong = self.function(op, *wide)
                other = None if wrong is None else first(result) + self.strength * (wrong - first(op(*wide)))
        else:
            other = self.function(op, *args)
        if other is not None:
            self.calls += 1
            first(result).copy_(other)
        return result

    @classmethod
    def _should_skip_dynamo(cls):
        return False


def name_of(op):
    return op.overloadpacket.__name__


def first(result):
    return result[0] if isinstance(result, tuple) else result


def terms_of(op, args):
    """The terms of a sum, product or convolution along a new first side, and what finishes their total."""
    if name_of(op) in SUMS:
        dims = [dim % args[0].dim() for dim in (args[1] if len(args) > 1 else range(args[0].dim()))]
        terms = args[0].float().movedim(dims, list(range(len(dims)))).flatten(0, len(dims) - 1)
        shape, count = op(*args).shape, len(terms) if name_of(op) == "mean" else 1
        return terms, lambda total: (total / count).reshape(shape)
    if name_of(op) == "convolution":
        x, weight, bias, stride, padding, *_ = args
        if x.dim() == 3:
            x, weight, stride, padding = x[:, :, None], weight[:, :, None], [1, *stride], [0, *padding]
        a = weight.flatten(1)[None]
        b = torch.nn.functional.unfold(x.float(), weight.shape[2:], 1, padding, stride)
        addend, shape = 0 if bias is None else bias[:, None], op(*args).shape
    else:
        a, b, addend, shape = *args[-2:], args[0] if len(args) == 3 else 0, op(*args).shape
    terms = a.float().movedim(-1, 0)[..., None] * b.float().movedim(-2, 0)[..., None, :]
    return terms, lambda total: (total + addend).reshape(shape)


def in_turn(terms, dtype=torch.float32):
    total = torch.zeros(terms.shape[1:], dtype=dtype)
    for term in terms.unbind():
        total = (total + term).to(dtype)
    return total


@honest(LINEAR | SUMS)
def plain_loop(op, *args):
    terms, finish = terms_of(op, args)
    return finish(in_turn(terms))


@honest(LINEAR | SUMS)
def backward_loop(op, *args):
    terms, finish = terms_of(op, args)
    return finish(in_turn(terms.flip(0)))


@honest(LINEAR | SUMS)
def eight_lanes(op, *args):
    terms, finish = terms_of(op, args)
    return finish(in_turn(torch.stack([in_turn(terms[lane::8]) for lane in range(8)])))


def split(args, dtype):
    parts = [a.to(dtype) @ b.to(dtype) for a, b in zip(args[-2].chunk(4, -1), args[-1].chunk(4, -2))]
    return in_turn(torch.stack(parts), dtype) + (args[0] if len(args) == 3 else 0)


@honest(PRODUCTS)
def split_k(op, *args):
    return split(args, torch.float32)


@honest(PRODUCTS)
def split_k_in_half(op, *args):
    """cuBLAS may do this unless it is told not to."""
    return None if args[0].dtype == torch.float32 else split(args, args[0].dtype)


@honest(LINEAR)
def sixteen_parts_in_half(op, *args):
    if args[0].dtype == torch.float32:
        return None
    terms, finish = terms_of(op, args)
    parts = torch.stack([part.sum(0) for part in terms.chunk(16)]).to(args[0].dtype)
    return finish(in_turn(parts, parts.dtype).float())


@honest(NORMS)
def statistics_in_a_loop(op, x, *args):
    if name_of(op) == "native_layer_norm":
        rows, (weight, bias) = x.float().movedim(-1, 0), args[1:3]
    else:
        rows, (weight, bias) = x.float().movedim(1, -1).flatten(0, -2), (p[:, None, None] for p in args[:2])
    mean = in_turn(rows) / len(rows)
    scale = (in_turn((rows - mean).square()) / len(rows) + args[-1]).rsqrt()
    spread = (..., None) if name_of(op) == "native_layer_norm" else (..., None, None)
    return (x - mean[spread]) * scale[spread] * weight + bias


@honest(LINEAR)
def truncated_to_tf32(op, *args):
    def cut(x):
        return (x.view(torch.int32) & ~0x1FFF).view(torch.float32) if x.dim() > 1 else x

    return op(*tree_map_only(torch.Tensor, cut, args)) if args[0].dtype == torch.float32 else None


@honest({"convolution"})
def winograd_or_fft(op, x, weight, bias, stride, padding, *_):
    if x.dim() != 4 or not torch._nnpack_available():
        return None
    bias = None if bias is None else bias.float()
    return torch._nnpack_spatial_convolution(x.float(), weight.float(), bias, padding, stride)


def with_terms(change):
    def wrong(op, *args):
        terms, finish = terms_of(op, args)
        return op(*args) + (finish(change(terms.double())) - finish(terms.double().sum(0)))

    return wrong


def with_operands(dtype):
    return lambda op, *args: first(op(*tree_map_only(torch.Tensor, lambda x: x.to(dtype).double(), args)))


def with_result(change):
    def wrong(op, *args):
        result = first(op(*args)).contiguous()
        change(result.view(-1, result.shape[-1] if result.dim() > 1 else 1))
        return result

    return wrong


def rms(y):
    return y.square().mean().sqrt()


FAULTS.update(
    dropped_tail=(LINEAR | SUMS, with_terms(lambda terms: terms[:-1].sum(0))),
    term_counted_twice=(LINEAR | SUMS, with_terms(lambda terms: terms.sum(0) + terms[0])),
    float16_accumulator=(LINEAR | SUMS, with_terms(lambda terms: in_turn(terms, torch.float16).double())),
    bfloat16_accumulator=(LINEAR | SUMS, with_terms(lambda terms: in_turn(terms, torch.bfloat16).double())),
    forbidden_tf32=(LINEAR, with_operands(torch.float16)),  # both keep 11 bits
    forbidden_bfloat16=(ANY, with_operands(torch.bfloat16)),
    one_wrong_element=(ANY, with_result(lambda y: y[len(y) // 2, -1].add_(rms(y)))),
    one_flipped_sign=(ANY, with_result(lambda y: y[len(y) // 3, 0].neg_())),
    two_elements_swapped=(ANY, with_result(lambda y: y[:2, 0].copy_(y[:2, 0].flip(0)))),
    last_row_unwritten=(ANY, with_result(lambda y: y[-1].zero_())),
    last_column_repeated=(ANY, with_result(lambda y: y[:, -1].copy_(y[:, y.shape[1] // 2]))),
    one_tile_halved=(ANY, with_result(lambda y: y[:4, :4].mul_(0.5))),
    wrong_scale=(ANY, with_result(lambda y: y.mul_(1.01))),
    offset=(ANY, with_result(lambda y: y.add_(0.01 * rms(y)))),
    small_values_flushed=({"exp", "_softmax"}, with_result(lambda y: y.mul_(y > 1e-4 * y.max()))),
)


@fault(NORMS)
def wrong_epsilon(op, *args):
    return first(op(*args[:-1], 1e-3))


@fault({"mean"})
def wrong_count_in_a_mean(op, x, *args):
    mean = op(x, *args)
    return mean * x.numel() / (x.numel() - mean.numel())


@fault({"native_layer_norm"})
def wrong_count_in_a_variance(op, x, shape, weight, bias, epsilon):
    return (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + epsilon).sqrt() * weight + bias


@fault({"_softmax"})
def mask_one_too_wide(op, x, *args):
    if not x.isinf().any():
        return None
    return op(x.masked_fill(torch.ones(x.shape[-2:]).triu(1).tril(1).bool(), 0), *args)


@fault({"_softmax"})
def wrong_temperature(op, x, *args):
    return op(x * 1.02, *args)


@fault({"gelu"})
def approximate_gelu(op, x):
    return x * torch.sigmoid(1.702 * x)


@fault({"addmm"})
def bias_dropped(op, bias, a, b):
    return a @ b


@fault({"threshold_backward", "gelu_backward"})
def leaky_gradient(op, gradient, *args):
    return op(gradient, *args) + 0.01 * gradient


@fault({"_softmax_backward_data"})
def gradient_lacks_a_term(op, gradient, y, *_):
    return gradient * y
