# Faults of PyTorch's own releases. An entry applies on a stack only if its reproducer fails there.
# The keys are those of known-issues.yaml, and those of UpstreamFault in upstream.py.
# A reproducer must end in an assert of its own, and should run on torch 1.7.1.
# One with `device: cuda` puts its tensors on DEVICE.
# Entries with `up_to: any` overflow, or read the wrong memory, which may hold anything, unless they say why.
faults:
  # ---- Elementwise functions

  - name: fmod-huge-quotient
    case: ["fmod[float32,*values=wide*", "fmod[bfloat16,*values=wide*",
           "remainder[float32,*values=wide*", "remainder[bfloat16,*values=wide*"]
    kind: [nonfinite, values]
    reason: fmod and remainder give NaN where the quotient overflows (pytorch 193753)
    reproducer: |
      import torch
      x, divisor = torch.full([67], 2.0**120), torch.full([67], 3 * 2.0**-20)
      assert (x.fmod(divisor) == 2.0**-20).all(), x.fmod(divisor)

  - name: erf-tiny-bfloat16
    case: ["erf[bfloat16,*values=tiny*", "erf[bfloat16,*values=wide*"]
    kind: values
    reason: erf gives 0 for a tiny bfloat16 value
    reproducer: |
      import torch
      y = torch.full([32], 1e-12).bfloat16().erf()
      assert (y > 1e-12).all(), y

  - name: erf-near-zero
    case: ["erf[float32,*values=normal*", "erf[float32,*values=special*"]
    output: [y, y.*]
    kind: values
    up_to: 2.0e-6
    reason: without MKL, float32 erf loses digits near zero
    reproducer: &erf |
      import torch
      y = torch.full([32], 1e-12).erf()
      assert (y > 1e-12).all(), y

  - name: erf-tiny
    case: ["erf[float32,*values=tiny*", "erf[float32,*values=wide*", "erf[float16,*values=tiny*", "erf[float16,*values=wide*"]
    output: [y, y.*]
    kind: values
    reason: without MKL, erf gives 0 for a tiny float32 value
    reproducer: *erf

  - name: gelu-infinity
    case: gelu[*,values=overflowed,*
    kind: [values, nonfinite]
    reason: gelu of infinity is NaN, in all but the smallest tensors
    reproducer: |
      import torch
      y = torch.nn.functional.gelu(torch.full([67], float("inf")))
      assert y.isinf().all(), y

  - name: gelu-strided-out
    case: gelu[*,out=*
    kind: [values, nonfinite, invariant]
    up_to: any
    reason: gelu takes out= for contiguous
    reproducer: |
      import torch; x = torch.randn(8, 9)
      y = torch.nn.functional.gelu(x, out=torch.zeros(9, 8).t())
      assert torch.allclose(y, torch.nn.functional.gelu(x), atol=1e-5)

  - name: gelu-tanh-bfloat16
    gone_in: 2.0.1
    case: gelu_tanh[bfloat16,*
    kind: values
    up_to: 0.02
    reason: the tanh form of gelu and its gradient round each of their steps to bfloat16
    reproducer: |
      import torch; x = torch.linspace(-3, -2, 64).bfloat16()
      dx = lambda x: torch.autograd.grad(torch.nn.functional.gelu(x.requires_grad_(), approximate="tanh").sum(), x)[0]
      assert torch.allclose(dx(x.float()), dx(x).float(), rtol=0.02)

  - name: softshrink-loses-nan
    gone_in: 2.7.1
    case: softshrink[*values=nan*
    kind: [values, nonfinite]
    up_to: 4
    reason: softshrink turns NaN into 0
    reproducer: |
      import torch
      y = torch.nn.functional.softshrink(torch.full([67], float("nan")))
      assert y.isnan().all(), y

  - name: hardsigmoid-float64
    case: hardsigmoid[float64,*form=backward*
    output: dx*
    kind: values
    up_to: 1.0e-7
    reason: the float64 gradient of hardsigmoid has only float32's digits
    reproducer: |
      import torch; x = torch.zeros(1, dtype=torch.float64, requires_grad=True)
      torch.nn.functional.hardsigmoid(x).backward()
      assert abs(x.grad.item() - 1 / 6) < 1e-12, x.grad

  - name: bessel-float64
    gone_in: 2.16.0
    case: ["acceptance::bessel_j*[float64,*", "acceptance::bessel_y*[float64,*"]
    kind: values
    up_to: 1.0e-8
    reason: in float64, the Bessel functions J and Y keep only nine digits
    reproducer: |
      import torch
      y = torch.special.bessel_j0(torch.tensor(4.0, dtype=torch.float64))
      assert abs(y.item() + 0.3971498098638474) < 1e-13, y.item()

  - name: sign-bfloat16
    gone_in: 1.12.0
    case: ["sign[bfloat16,*", "abs[bfloat16,*form=backward*", "softsign[bfloat16,*form=backward*",
           "l1_loss[bfloat16,*form=backward*"]
    kind: values
    reason: sign gives almost 0 in bfloat16, and so do the gradients of abs and l1_loss
    reproducer: |
      import torch
      y = torch.full([67], 3.0).bfloat16().sign()
      assert (y == 1).all(), y

  - name: logit-gradient-bfloat16
    gone_in: 1.12.0
    case: ["logit[bfloat16,*form=backward*", "acceptance::logit_inside[bfloat16,*"]
    output: dx*
    kind: [values, nonfinite]
    up_to: any
    reason: the bfloat16 gradient of logit is NaN or huge
    reproducer: |
      import torch; x = torch.full([67], 0.25).bfloat16().requires_grad_()
      x.logit().backward(torch.ones_like(x))
      assert ((x.grad > 5) & (x.grad < 6)).all(), x.grad

  - name: complex-asin
    gone_in: 2.7.0
    case: complex_asin[float32,*values=far*
    kind: [values, nonfinite]
    up_to: any
    reason: asin of a large complex64 value is infinite (pytorch 138327)
    reproducer: |
      import torch
      y = torch.full([67], -3000 + 3000j).asin()
      assert torch.allclose(y.imag, torch.tensor(9.0461), atol=1e-3), y

  - name: complex-acos
    gone_in: 1.12.0
    case: complex_acos[float32,*values=far*
    kind: [values, nonfinite]
    up_to: any
    reason: acos of a large complex64 value is infinite
    reproducer: |
      import torch
      y = torch.full([67], -3000 + 3000j).acos()
      assert torch.allclose(y.imag, torch.tensor(-9.0461), atol=1e-3), y

  - name: linspace-integers
    gone_in: 2.0.1
    case: linspace_integers[*
    kind: values
    reason: linspace to an integer dtype rounds its second half the wrong way (pytorch 81996)
    reproducer: |
      import torch
      y = torch.linspace(0, 7, 61, dtype=torch.int32)
      assert y.tolist() == [n * 7 // 60 for n in range(61)], y

  # ---- Sums and products

  - name: norm-long-sum
    gone_in: 2.16.0
    case: ["large::norm[float32,option=all,size=large,values=far,*"]
    kind: values
    reason: norm adds millions of squares in a plain float32 loop, where sum would keep 3 more digits
    reproducer: |
      import torch
      x = torch.randn(2**21) / 2 + 300
      assert torch.allclose(x.norm(), x.square().sum().sqrt(), rtol=1e-4, atol=0)

  - name: norm-of-rows
    gone_in: 1.12.0
    case: smoke::long_sum
    output: norm
    kind: values
    up_to: 1.0e-4
    reason: norm adds up a long row in a single float32, and loses three digits
    reproducer: |
      import torch
      x = torch.randn(4, 250_000) + 0.5
      assert torch.allclose(x.norm(dim=1).double(), x.double().norm(dim=1), rtol=2e-5, atol=0)

  - name: l1-norm-half
    gone_in: 2.1.2
    case: norm_p[*16,option=l1,*
    output: [y, y.*]
    kind: values
    reason: the 1-norm adds half-precision values in half precision
    reproducer: |
      import torch
      y = torch.ones(2, 5000).half().norm(1, -1)
      assert (y > 4900).all(), y

  - name: sum-bfloat16
    gone_in: 2.3.0
    case: ["sum[bfloat16,*size=tall*", "sum[bfloat16,*size=long*", "mean[bfloat16,*size=tall*", "mean[bfloat16,*size=long*"]
    output: [y, y.*]
    kind: values
    reason: a long sum of a strided bfloat16 tensor stops growing (pytorch 83149)
    reproducer: |
      import torch
      y = torch.ones(1500, 8, 6).bfloat16()[:, :7, :5].sum()
      assert y > 52_000, y

  - name: products-in-half
    gone_in: 2.3.0
    case: ["mm[*16,*", "addmm[*16,*", "bmm[*16,*", "addbmm[*16,*", "baddbmm[*16,*", "mv[*16,*", "addmv[*16,*",
           "addr[*16,*", "dot[*16,*", "matmul_*[*16,*", "linear[*16,*", "bilinear[*16,*", "einsum[*16,*",
           "tensordot[*16,*", "conv*d[bfloat16,*", "scaled_dot_product_attention[bfloat16,*",
           "multi_head_attention[bfloat16,*", "acceptance::vdot[*16,*", "smoke::*matmul[bfloat16*",
           "smoke::*conv*d[bfloat16*", "smoke::cnn[bfloat16]"]
    kind: values
    up_to: 1
    reason: where oneDNN can't take them, matrix products and convolutions add their terms in half precision
    reproducer: |
      import torch; x = torch.ones(4, 4096).bfloat16()
      y = torch.cat([x @ x.t(), x @ x.t().contiguous()])
      assert (y > 4000).all(), y

  - name: softmax-sums-bfloat16
    gone_in: 1.12.0
    case: ["log_softmax[bfloat16,*", "cross_entropy[bfloat16,*size=long*"]
    kind: values
    up_to: 0.2
    reason: log_softmax adds up its exponentials in bfloat16
    reproducer: |
      import torch
      y = torch.zeros(2, 20_000).bfloat16().log_softmax(-1)
      assert (y < -9.8).all(), y

  - name: loss-sums-bfloat16
    gone_in: 1.12.0
    case: ["cross_entropy[bfloat16,*", "cross_entropy_2d[bfloat16,*", "nll_loss[bfloat16,*"]
    kind: values
    up_to: 25
    reason: nll_loss and cross_entropy count and add their samples in bfloat16
    reproducer: |
      import torch; x = torch.ones(1000, 2).bfloat16().requires_grad_()
      torch.nn.functional.nll_loss(x, torch.zeros(1000).long()).backward()
      assert x.grad[0, 0] > -0.0011, x.grad

  - name: baddbmm-keeps-nan
    gone_in: 2.1.2
    case: baddbmm[*option=beta0*
    kind: [nonfinite, values]
    reason: with beta=0, baddbmm keeps a NaN that it should ignore (pytorch 80588)
    reproducer: |
      import torch; c = torch.full([2, 3, 4], float("nan"))
      c.baddbmm_(torch.ones(2, 3, 5), torch.ones(2, 5, 4), beta=0)
      assert (c == 5).all(), c

  - name: int-mm-overlap
    gone_in: 2.15.0
    case: ["int8_mm[*=expanded*", "int8_mm[*=broadcast*", "int8_mm[*=overlapping*"]
    kind: values
    up_to: any
    reason: on a CPU with VNNI, _int_mm returns uninitialised memory if an operand's rows overlap
    reproducer: |
      import torch
      y = torch._int_mm(torch.ones(1, 8).char().expand(17, 8), torch.ones(8, 8).char())
      assert (y == 8).all(), y

  - name: matmul-strided-out
    case: ["matmul_folded[*,out=transposed]", "matmul_folded[*,out=sliced]"]
    kind: raised
    message: must match the size of tensor b
    device: any
    reason: matmul of a batch and a matrix raises if out= is not contiguous
    reproducer: |
      import torch
      out = torch.empty(2, 4, 3).transpose(1, 2)
      assert (torch.matmul(torch.ones(2, 3, 5), torch.ones(5, 4), out=out) == 5).all()

  - name: det-empty
    gone_in: 2.13.0
    case: det[*,size=empty,*form=backward]
    kind: raised
    message: not have been used in the graph
    device: any
    reason: det of an empty batch has no gradient (pytorch 177498)
    reproducer: |
      import torch; a = torch.ones(0, 3, 3, requires_grad=True)
      assert torch.autograd.grad(a.det().sum(), a)[0].shape == a.shape

  # ---- Selection and indexing

  - name: median-stride-0
    case: ["median[*,option=first,*x=expanded*", "median[*,option=last,*x=broadcast*"]
    output: [y, y.*]
    kind: [values, nonfinite]
    up_to: any
    reason: median along a dimension of stride 0 returns uninitialised memory
    reproducer: |
      import torch
      y = torch.tensor([[1.0], [2.0], [3.0]]).expand(3, 67).median(1).values
      assert y.tolist() == [1, 2, 3], y

  - name: median-ignores-nan
    gone_in: 1.12.0
    case: median[*values=nan*
    kind: nonfinite
    reason: median ignores a NaN
    reproducer: |
      import torch
      y = torch.tensor([[1.0, 2.0, float("nan")]]).median(1).values
      assert y.isnan().all(), y

  - name: gather-stride-0
    gone_in: 2.6.0
    case: ["gather[*index=overlapping*", "gather[*index=broadcast*", "gather[*index=expanded*",
           "scatter_add[*index=overlapping*", "scatter_add[*index=broadcast*", "scatter_add[*index=expanded*"]
    kind: values
    reason: gather and scatter_add misread an index whose last stride is 0 (pytorch 129093)
    reproducer: |
      import torch; x, index = torch.randn(6, 32, 16), (torch.arange(37) % 6).as_strided((6, 32, 16), (1, 1, 0))
      y = x.gather(0, index)
      assert torch.equal(y, x.gather(0, index.contiguous()))

  - name: masked-scatter-transposed
    gone_in: 2.1.2
    case: masked_select[*form=backward*x=transposed*
    output: dx*
    kind: values
    reason: the gradient of masked_select is scrambled if its input is transposed
    reproducer: |
      import torch; x = torch.zeros(4, 3).t().requires_grad_(); mask = torch.ones(4, 3).bool().t()
      x.masked_select(mask).backward(torch.arange(12.0))
      assert torch.equal(x.grad.flatten(), torch.arange(12.0)), x.grad

  - name: embedding-bag-frequency
    gone_in: 2.14.1
    case: ["embedding_bag_by_frequency[*form=backward*", "compiled::embedding_bag_by_frequency[*"]
    output: dtable*
    kind: values
    reason: embedding_bag with scale_grad_by_freq divides by the counts of other rows (pytorch 190063)
    reproducer: |
      import torch; table, bags = torch.ones(6, 4, requires_grad=True), torch.tensor([[0, 0, 0, 2], [4, 5, 5, 2]])
      torch.nn.functional.embedding_bag(bags, table, mode="sum", scale_grad_by_freq=True).sum().backward()
      assert torch.allclose(table.grad[:, 0], torch.tensor([1.0, 0, 1, 0, 1, 1])), table.grad

  - name: triangle-strided-out
    case: ["opinfo::tril[*check=out]", "opinfo::triu[*check=out]", "opinfo::lu_unpack[*check=out]", "opinfo::linalg.lu[*check=out]"]
    kind: [invariant, crash]
    reason: with two batch dimensions, tril and triu misread the strides of out=, and may write past it
    reproducer: |
      import torch; x, memory = torch.ones(3, 3, 5, 5), torch.zeros(10_000)
      y = torch.tril(x, out=memory[:225].view(3, 5, 5, 3).permute(0, 3, 1, 2))
      assert torch.equal(y, x.tril())

  # ---- Convolution, pooling and interpolation

  - name: conv-channels-last-weight
    gone_in: 1.13.0
    case: conv2d[*size=one,*weight=channels_last*
    kind: values
    up_to: 4
    reason: conv2d of one channel is wrong with a channels-last weight (pytorch 82060)
    reproducer: |
      import torch; x, w = torch.randn(1, 1, 24, 24), torch.randn(16, 1, 3, 3)
      conv = lambda w: torch.nn.functional.conv2d(x, w, padding=1)
      assert torch.allclose(conv(w.to(memory_format=torch.channels_last)), conv(w), atol=1e-4)

  - name: conv-transpose-bfloat16
    gone_in: 2.0.1
    case: conv_transpose*d[bfloat16,*
    kind: values
    up_to: 2.5
    reason: on a CPU with AVX-512, a bfloat16 transposed convolution is computed as a plain one
    reproducer: |
      import torch; x, w = torch.randn(4, 32, 216).bfloat16(), torch.randn(32, 32, 3).bfloat16()
      y = torch.conv_transpose1d(x, w, padding=1)
      assert not torch.allclose(y.float(), torch.conv1d(x.float(), w.float(), padding=1), atol=1)

  - name: conv-transpose-raises
    gone_in: 2.0.1
    case: ["smoke::conv_transpose2d[bfloat16]", "conv_transpose*d[bfloat16,*"]
    kind: raised
    reason: a bfloat16 transposed convolution with a stride raises
    reproducer: |
      import torch; x, w = torch.ones(2, 8, 5, 5).bfloat16(), torch.ones(8, 4, 3, 3).bfloat16()
      try: torch.conv_transpose2d(x, w, stride=2, padding=1)
      except RuntimeError as error: assert "primitive descriptor" in str(error) or "not implemented" in str(error)

  - name: pool-past-the-end
    gone_in: 1.12.0
    case: ["max_pool*d[*option=gapped*", "avg_pool*d[*option=gapped*"]
    kind: [shape, missing, extra, crash, raised]
    device: any
    reason: with ceil_mode, pooling takes a window that starts past the end, and may crash
    reproducer: |
      import torch
      y = torch.nn.functional.avg_pool2d(torch.ones(1, 1, 5, 5), 1, 3, ceil_mode=True)
      assert y.shape[2:] == (2, 2), y.shape

  - name: adaptive-max-pool-bfloat16
    gone_in: 2.11.0
    case: adaptive_max_pool*d[bfloat16,*form=backward*
    output: dx*
    kind: values
    reason: in bfloat16, adaptive_max_pool rounds its indices, so its gradient goes to the wrong element
    reproducer: |
      import torch; x = (torch.arange(400) == 301).view(1, 1, 1, -1).bfloat16().requires_grad_()
      torch.nn.functional.adaptive_max_pool2d(x, 1).sum().backward()
      assert x.grad[0, 0, 0, 301] == 1, x.grad.nonzero()

  - name: adaptive-avg-pool3d-aborts
    gone_in: 1.12.0
    case: adaptive_avg_pool3d[bfloat16,*
    kind: crash
    reason: adaptive_avg_pool3d aborts the process in bfloat16, where it should raise
    reproducer: |
      import torch
      y = torch.nn.functional.adaptive_avg_pool3d(torch.ones(2, 32, 8, 8, 10).bfloat16(), 3)
      assert (y == 1).all(), y

  - name: adaptive-avg-pool-half
    gone_in: 1.12.0
    case: ["adaptive_avg_pool1d[*16,*", "adaptive_avg_pool2d[*16,*"]
    output: [y, y.*]
    kind: values
    up_to: 0.01
    reason: adaptive_avg_pool adds half-precision values in half precision
    reproducer: |
      import torch
      y = torch.nn.functional.adaptive_avg_pool2d(torch.ones(1, 1, 2, 5000).half(), 2)
      assert (y > 0.99).all(), y

  - name: interpolate-positions-bfloat16
    gone_in: 2.1.2
    case: ["interpolate_*linear[bfloat16,*", "interpolate_bicubic[bfloat16,*"]
    kind: [values, nonfinite]
    up_to: any
    reason: linear and cubic interpolation compute their positions in bfloat16, and may read past the end
    reproducer: |
      import torch; x = torch.randn(1, 1, 2, 601)
      up = lambda x: torch.nn.functional.interpolate(x, (2, 1203), mode="bicubic", align_corners=False).float()
      assert torch.allclose(up(x.bfloat16()), up(x), atol=0.1)

  - name: bicubic-positions-float16
    gone_in: 1.12.0
    case: interpolate_bicubic[float16,*
    kind: values
    reason: bicubic interpolation computes its positions in float16
    reproducer: |
      import torch; x = torch.randn(1, 1, 2, 601)
      up = lambda x: torch.nn.functional.interpolate(x, (2, 1203), mode="bicubic", align_corners=False).float()
      assert torch.allclose(up(x.half()), up(x), atol=0.1)

  - name: nearest-positions-bfloat16
    gone_in: 2.1.2
    case: ["interpolate_nearest*[bfloat16,*", "acceptance::double_nearest*[bfloat16,*"]
    kind: [values, nonfinite]
    up_to: any
    reason: nearest interpolation computes its positions in bfloat16
    reproducer: |
      import torch; x = torch.randn(1, 1, 601).bfloat16()
      up = lambda x: torch.nn.functional.interpolate(x, 1024).float()
      assert torch.equal(up(x), up(x.float()))

  - name: bicubic-same-size
    gone_in: 1.12.0
    case: ["interpolate_bicubic[*option=same,*", "smoke::bicubic[float32,size=5]"]
    kind: values
    reason: bicubic interpolation to the same size loses all samples but the first (pytorch 49159)
    reproducer: |
      import torch; x = torch.randn(3, 2, 5, 5)
      y = torch.nn.functional.interpolate(x, (5, 5), mode="bicubic", align_corners=False)
      assert torch.allclose(y, x, atol=1e-5)

  - name: antialias-width-1
    gone_in: 2.16.0
    case: interpolate_*_antialias[*,option=down,size=narrow,*
    kind: values
    up_to: 4
    reason: antialiased interpolation to a width of 1 and another height is wrong
    reproducer: |
      import torch; x = torch.randn(1, 1, 9, 2)
      down = lambda x, size: torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
      assert torch.allclose(down(x, (5, 1)), down(x.mT.contiguous(), (1, 5)).mT, atol=1e-5)

  # ---- Normalisation

  - name: layer-norm-far
    gone_in: 1.12.0
    case: ["layer_norm[float32,*values=far*", "layer_norm_plain[float32,*values=far*", "group_norm[float32,*values=far*",
           "smoke::layer_norm_far_from_zero"]
    kind: values
    up_to: 0.3
    reason: layer_norm and group_norm take the variance as E[x²] − E[x]², which cancels far from zero (pytorch 40302)
    reproducer: |
      import torch; x = torch.randn(4, 512) / 2 + 300
      norm = lambda x: torch.nn.functional.layer_norm(x, [512])
      assert torch.allclose(norm(x), norm(x - 300), atol=0.005)

  - name: layer-norm-half-sums
    case: ["layer_norm[*16,size=tall,*form=backward*", "layer_norm[*16,size=block,*form=backward*",
           "large::layer_norm[*16,*form=backward*"]
    output: [dweight*, dbias*]
    kind: values
    reason: layer_norm adds up the gradients of its weight and bias in half precision
    reproducer: |
      import torch; torch.set_num_threads(2); layer = torch.nn.LayerNorm(8).bfloat16()
      layer(torch.randn(5000, 8).bfloat16()).sum().backward()
      assert (layer.bias.grad > 4900).all(), layer.bias.grad

  - name: group-norm-far
    case: group_norm[float32,*values=far,*x=channels_last*
    kind: [values, nonfinite]
    up_to: 1000  # a variance of zero makes the values 1/√eps times too large
    reason: channels-last group_norm takes the variance as E[x²] − E[x]², which cancels far from zero
    reproducer: |
      import torch; x = torch.randn(2, 5, 9, 35).permute(0, 3, 1, 2) / 2 + 300
      norm = lambda x: torch.nn.functional.group_norm(x, 1)
      assert torch.allclose(norm(x), norm(x.contiguous()), atol=0.005)

  - name: batch-norm-strided-weight
    case: batch_norm*form=backward,x=channels_last,weight=sliced,*grad=channels_last]
    output: [dx*, dweight]
    kind: [values, nonfinite]
    up_to: any
    reason: the channels-last gradient of batch_norm ignores the strides of its weight and statistics
    reproducer: |
      import torch; x = torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2).requires_grad_(); w = torch.arange(6.0)[::2]
      dx = lambda w: torch.autograd.grad(torch.nn.functional.batch_norm(x, None, None, w, None, True), x, x**2)[0]
      assert torch.allclose(dx(w), dx(w.clone()), atol=1e-4)

  - name: batch-norm-large
    case: large::batch_norm[float32,option=train,size=large,values=far,form=forward,x=channels_last]
    kind: values
    up_to: 4
    reason: channels-last batch_norm adds up a whole channel in one float32 for each thread
    reproducer: |
      import torch; torch.set_num_threads(2); x = torch.randn(64, 256, 256, 4).permute(0, 3, 1, 2) + 100
      norm = lambda x: torch.nn.functional.batch_norm(x, None, None, training=True)
      assert torch.allclose(norm(x), norm(x.contiguous()), atol=0.01)

  - name: batch-norm-strided-out
    case: opinfo::*native_batch_norm*[*check=out]
    kind: invariant
    message: out= gives
    reason: native_batch_norm takes a channels-last out= for contiguous
    reproducer: |
      import torch; given = torch.randn(3, 2, 3, 4), None, None, None, None, True, 0.1, 1e-5
      out = torch.zeros(3, 3, 4, 2).permute(0, 3, 1, 2), torch.zeros(2), torch.zeros(2)
      assert torch.allclose(torch.native_batch_norm(*given, out=out)[0], torch.native_batch_norm(*given)[0], atol=1e-5)

  - name: instance-norm-one-sample
    case: instance_norm[*,size=sample,*grad=channels_last]
    output: [dx*, dweight, dbias]
    kind: values
    up_to: 4
    reason: for one sample, the gradient of instance_norm takes a channels-last gradient for contiguous
    reproducer: |
      import torch; x, g = torch.randn(1, 3, 4, 5).requires_grad_(), torch.randn(1, 4, 5, 3).permute(0, 3, 1, 2)
      dx = lambda g: torch.autograd.grad(torch.nn.functional.instance_norm(x), x, g)[0]
      assert torch.allclose(dx(g), dx(g.contiguous()), atol=1e-4)

  - name: weight-norm-float16
    gone_in: 2.1.2
    case: weight_norm[float16,*
    kind: values
    up_to: 0.3
    reason: weight_norm adds its squares in float16
    reproducer: |
      import torch
      y = torch._weight_norm(torch.ones(2, 10_000).half(), torch.ones(2, 1).half(), 0)
      assert (y < 0.0102).all(), y

  # ---- Attention and losses

  - name: attention-overlap
    case: ["scaled_dot_product_attention[*,q=overlapping*", "attention_*,q=overlapping*"]
    kind: [values, nonfinite]
    up_to: any
    reason: fused attention is wrong for a query whose rows overlap, as those of unfold do
    reproducer: |
      import torch; q, k = torch.randn(12).unfold(0, 8, 1)[None, None], torch.randn(1, 1, 7, 8)
      attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, k, k)
      assert torch.allclose(attend(q), attend(q.contiguous()), atol=1e-5)

  - name: attention-loses-nan
    case: ["scaled_dot_product_attention[*,option=unmasked,size=one,values=nan,*",
           "scaled_dot_product_attention[*,option=unmasked,size=short,values=nan,*",
           "scaled_dot_product_attention[*,option=causal,size=short,values=nan,*"]
    kind: nonfinite
    reason: with fewer keys than a vector holds, fused attention turns a NaN in the query into zeros
    reproducer: |
      import torch; q, k = torch.full([1, 1, 1, 8], float("nan")), torch.randn(1, 1, 3, 8)
      y = torch.nn.functional.scaled_dot_product_attention(q, k, k)
      assert y.isnan().all(), y

  - name: attention-loses-any-nan
    gone_in: 2.7.1
    case: scaled_dot_product_attention[*,values=nan,*
    kind: [nonfinite, values]
    up_to: 4
    reason: fused attention turns a NaN in the query into zeros, however many keys it has
    reproducer: |
      import torch; q, k = torch.full([1, 1, 19, 24], float("nan")), torch.randn(1, 1, 35, 24)
      y = torch.nn.functional.scaled_dot_product_attention(q, k, k)
      assert y.isnan().all(), y

  - name: encoder-additive-mask
    case: models::encoder_layer_inference[*,mask=additive]
    output: fused
    kind: [values, nonfinite]
    device: any
    reason: the fused path of TransformerEncoderLayer takes an additive mask for a boolean one (pytorch 118628)
    reproducer: |
      import torch; layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
      x, mask = torch.randn(1, 5, 8), torch.randn(5, 5)
      assert torch.allclose(torch.no_grad()(layer)(x, mask), layer(x, mask), atol=1e-4)

  - name: smoothed-loss-overflow
    case: cross_entropy_smoothed[float16,*
    output: y
    kind: nonfinite
    device: any
    reason: with label smoothing, cross_entropy overflows float16 before it divides its sum
    reproducer: |
      import torch; x, target = torch.zeros(256, 160).half(), torch.zeros(256).long()
      y = torch.nn.functional.cross_entropy(x, target, label_smoothing=0.1)
      assert y.isfinite(), y

  - name: soft-loss-overflow
    case: cross_entropy_soft[float16,option=mean,size=block,*
    output: y
    kind: nonfinite
    device: any
    reason: with soft targets, cross_entropy overflows float16 before it divides its sum
    reproducer: |
      import torch; x = torch.zeros(256, 160).half()
      y = torch.nn.functional.cross_entropy(x, x + 0.5)
      assert y.isfinite(), y

  - name: chunked-loss-second-derivative
    case: opinfo::nn.functional.linear_cross_entropy.chunked*[*check=second_derivative]
    kind: invariant
    device: any
    reason: in chunks, linear_cross_entropy has no second derivative, and silently gives zero for it
    reproducer: |
      import torch; x, w = torch.randn(3, requires_grad=True), torch.randn(4, 3, requires_grad=True)
      def second(options):
          loss = torch.nn.functional.linear_cross_entropy(x, w, torch.tensor(1), options=options)
          return torch.autograd.grad(torch.autograd.grad(loss, x, create_graph=True)[0].square().sum() + x.sum(), x)[0]
      assert torch.allclose(second(torch.nn.LinearCrossEntropyOptions(batch_chunk_size=2)), second(None), atol=1e-4)

  # ---- Optimisers and samplers

  - name: fused-sgd-half
    gone_in: 2.14.1
    case: ["acceptance::SGD[*16,*way=fused]", "optimisers::SGD[*16,*way=fused]"]
    kind: values
    reason: fused SGD leaves most half-precision weights unchanged
    reproducer: |
      import torch; w = torch.zeros(67).bfloat16().requires_grad_(); w.grad = torch.ones(67).bfloat16()
      torch.optim.SGD([w], lr=1, fused=True).step()
      assert (w == -1).all(), w

  - name: asgd-foreach
    gone_in: 2.5.1
    case: ["acceptance::ASGD[*way=foreach]", "optimisers::ASGD[*way=foreach]"]
    kind: values
    up_to: 0.1
    device: any
    reason: the foreach form of ASGD decays its rate otherwise than the plain one
    reproducer: |
      import torch
      def trained(foreach):
          w = torch.ones(3, requires_grad=True); w.grad = torch.ones(3)
          optimiser = torch.optim.ASGD([w], lr=0.125, lambd=0.25, foreach=foreach)
          for _ in range(7): optimiser.step()
          return w
      assert torch.allclose(trained(True), trained(False), atol=1e-5)

  - name: amsgrad-foreach
    gone_in: 1.13.0
    case: ["acceptance::Adam*[*option=amsgrad,way=foreach]", "optimisers::Adam*[*option=amsgrad,way=foreach]"]
    kind: values
    up_to: 0.1
    device: any
    reason: the foreach form of Adam with amsgrad forgets its largest second moment
    reproducer: |
      import torch; w = torch.ones(3, requires_grad=True); w.grad = torch.ones(3)
      optimiser = torch.optim.Adam([w], amsgrad=True, foreach=True); optimiser.step()
      assert (optimiser.state[w]["max_exp_avg_sq"] > 0).all()

  - name: nadam-momentum
    gone_in: 2.0.1
    case: ["acceptance::NAdam[*way=loop]", "optimisers::NAdam[*way=loop]"]
    kind: values
    up_to: 0.1
    device: any
    reason: NAdam multiplies one momentum twice into its correction of the bias
    reproducer: |
      import torch
      def trained(foreach):
          w = torch.ones(3, requires_grad=True); w.grad = torch.ones(3)
          torch.optim.NAdam([w], lr=0.125, foreach=foreach).step()
          return w
      assert torch.allclose(trained(True), trained(False), atol=1e-5)

  - name: radam-foreach
    gone_in: 2.0.1
    case: ["acceptance::RAdam[*way=foreach]", "optimisers::RAdam[*way=foreach]"]
    kind: values
    up_to: 0.1
    device: any
    reason: the foreach form of RAdam ignores eps
    reproducer: |
      import torch
      def trained(foreach):
          w = torch.ones(3, requires_grad=True); w.grad = torch.ones(3)
          optimiser = torch.optim.RAdam([w], lr=0.125, eps=0.1, foreach=foreach)
          for _ in range(7): optimiser.step()
          return w
      assert torch.allclose(trained(True), trained(False), atol=1e-5)

  - name: randn-half-tails
    gone_in: 2.13.0
    case: ["acceptance::randn[*16]", "acceptance::normal_of_tensors[*16]", "samplers::randn[*16]",
           "samplers::normal_of_tensors[*16]"]
    kind: invariant
    message: its tail is wrong
    reason: in half precision, randn never draws past 3.3 to 3.9 standard deviations (pytorch 166853)
    reproducer: |
      import torch
      x = torch.randn(1_000_000, dtype=torch.bfloat16)
      assert (x.abs() > 3.6).sum() > 200

  # ---- torch.compile

  - name: compiled-expm1
    case: compiled::expm1[*
    output: y
    kind: values
    up_to: 1.0e-6
    compiles: true
    reason: compiled expm1 loses digits near zero
    reproducer: |
      import torch; x = torch.full([64], 1e-6)
      y = torch.compile(lambda x: x.expm1())(x)
      assert torch.allclose(y, x.expm1(), rtol=1e-4, atol=0), y

  - name: compiled-atanh
    case: compiled::atanh[*
    output: y
    kind: values
    up_to: 1.0e-6
    compiles: true
    reason: compiled atanh loses digits near zero
    reproducer: |
      import torch; x = torch.full([64], 1e-6)
      y = torch.compile(lambda x: x.atanh())(x)
      assert torch.allclose(y, x.atanh(), rtol=1e-4, atol=0), y

  - name: compiled-erf
    case: compiled::erf[*
    output: y
    kind: values
    up_to: 1.0e-6
    compiles: true
    reason: compiled erf loses digits near zero
    reproducer: |
      import torch; x = torch.full([64], 1e-6)
      y = torch.compile(lambda x: x.erf())(x)
      assert torch.allclose(y, x.erf(), rtol=1e-4, atol=0), y

  - name: compiled-int8-linear
    case: compiled::int8_weight_linear[*fed=by_a_view]
    kind: raised
    message: must be contiguous on the last dimension
    compiles: true
    reason: compiled code drops a contiguous() before _weight_int8pack_mm, which then raises
    reproducer: |
      import torch; x, weight, scales = torch.ones(144, 19), torch.ones(24, 144).char(), torch.ones(24)
      linear = torch.compile(lambda x: torch._weight_int8pack_mm((-x).t().contiguous(), weight, scales))
      assert (linear(x) == -144).all()

  - name: compiled-argmax
    case: compiled::argm*_flat[*fed=by_a_view]
    kind: values
    up_to: any
    compiles: true
    reason: a compiled argmax over a transposed intermediate gives the index of another element (pytorch 174073)
    reproducer: |
      import torch; x = torch.arange(1005.0).roll(142).view(67, 5, 3)
      find = lambda x: x.clone().neg_().transpose(0, -1).argmax()
      assert torch.compile(find)(x) == find(x)

  # ---- CUDA's kernels, which ROCm builds too

  - name: avg-pool-channels-last
    case: ["avg_pool1d[*,option=padded,*form=backward,x=transposed*",
           "avg_pool1d[*,option=uncounted,*form=backward,x=transposed*",
           "avg_pool2d[*,option=padded,*form=backward,x=channels_last*",
           "avg_pool2d[*,option=uncounted,*form=backward,x=channels_last*",
           "models::resnet_gradients[*,layout=channels_last]"]
    output: [dx*, d.0.0.weight]
    kind: values
    device: cuda
    reason: on a GPU, the channels-last gradient of avg_pool2d ignores its padding (pytorch 188344)
    reproducer: |
      import torch; x = torch.ones(2, 5, 9, 3, device=DEVICE).permute(0, 3, 1, 2).requires_grad_()
      dx = lambda x: torch.autograd.grad(torch.nn.functional.avg_pool2d(x, 3, 2, 1).sum(), x)[0]
      assert torch.allclose(dx(x), dx(x.contiguous()), atol=1e-5)

  - name: fused-gelu-tanh
    case: models::encoder_layer_inference[float32,activation=gelu,*
    output: fused
    kind: values
    up_to: 5.0e-4
    device: cuda
    reason: on a GPU, the fused path of TransformerEncoderLayer takes the tanh form of GELU for the exact one
    reproducer: |
      import torch; x, bias = torch.zeros(8, 8, device=DEVICE), torch.full([8], -2.75, device=DEVICE)
      y = torch._addmm_activation(bias, x, x, use_gelu=True)
      assert torch.allclose(y, torch.nn.functional.gelu(bias), atol=1e-5), y

  - name: attention-blind-row
    case: attention_blind_row[*16,*
    kind: values
    device: cuda
    reason: cuDNN's attention masks with -65504, so a query whose keys are all masked sees them all (pytorch 177842)
    reproducer: &blind |
      import torch
      for queries, keys, width in (19, 35, 24), (128, 128, 64):
          q, k = (torch.ones(2, 2, n, width, device=DEVICE).half() for n in (queries, keys))
          mask = torch.ones(queries, keys, device=DEVICE).bool(); mask[0] = False
          y = torch.nn.functional.scaled_dot_product_attention(q, k, k, mask)
          assert not (y[:, :, 0] > 0).any(), y[:, :, 0]

  - name: attention-all-blind
    case: attention_blind_row[*16,option=blind,size=one,*
    kind: values
    up_to: any  # every right value is zero
    device: cuda
    reason: cuDNN's attention ignores a mask that hides everything (pytorch 177842)
    reproducer: *blind

  - name: attention-column-mask
    case: scaled_dot_product_attention[*,option=bias,*mask=column*
    kind: raised
    message: last dimension must be contiguous
    device: cuda
    reason: on a GPU, attention raises for a mask that is broadcast over the keys
    reproducer: |
      import torch; q, mask = torch.ones(1, 2, 19, 24, device=DEVICE), torch.ones(1, 2, 19, 1, device=DEVICE)
      assert torch.allclose(torch.nn.functional.scaled_dot_product_attention(q, q, q, mask), q, atol=1e-3)

  - name: antialias-empty
    case: interpolate_*_antialias[*,size=empty,*
    kind: raised
    message: "error: invalid"  # CUDA's or HIP's, for a launch of no blocks
    device: cuda
    reason: on a GPU, antialiased interpolation of an empty batch raises
    reproducer: |
      import torch; x = torch.ones(0, 4, 6, 6, device=DEVICE)
      assert torch.nn.functional.interpolate(x, 13, mode="bilinear", antialias=True).shape == (0, 4, 13, 13)

  - name: addbmm-row-out
    case: addbmm[*,size=row,*out=transposed]
    kind: raised
    message: CUBLAS_STATUS
    device: cuda
    reason: cuBLASLt refuses the out= of addbmm if it is one row with the strides of a column
    reproducer: |
      import torch; a, b = torch.ones(2, 1, 67, device=DEVICE), torch.ones(2, 67, 19, device=DEVICE)
      y = torch.addbmm(b[0, :1], a, b, out=torch.empty(19, 1, device=DEVICE).t())
      assert (y == 135).all(), y

  - name: hardsigmoid-float64-gpu
    case: hardsigmoid[float64,*
    kind: values
    up_to: 1.0e-7
    device: cuda
    reason: on a GPU, float64 hardsigmoid has only float32's digits
    reproducer: |
      import torch
      y = torch.nn.functional.hardsigmoid(torch.zeros(1, dtype=torch.float64, device=DEVICE))
      assert abs(y.item() - 0.5) < 1e-12, y.item()

  - name: hardswish-float64-gpu
    case: hardswish[float64,*
    output: [y, y.*]
    kind: values
    up_to: 1.0e-7
    device: cuda
    reason: on a GPU, float64 hardswish has only float32's digits
    reproducer: |
      import torch
      y = torch.nn.functional.hardswish(torch.full([1], 4, dtype=torch.float64, device=DEVICE))
      assert abs(y.item() - 4) < 1e-12, y.item()

  - name: weight-norm-float64-gpu
    case: weight_norm[float64,*
    kind: values
    up_to: 2.0e-7
    device: cuda
    reason: on a GPU, float64 weight_norm takes its square root in float32
    reproducer: |
      import torch; v = torch.ones(2, 3, dtype=torch.float64, device=DEVICE)
      y = torch._weight_norm(v, torch.ones_like(v[:, :1]), 0)
      assert ((y - 3**-0.5).abs() < 1e-12).all(), y.tolist()
