# Failures that are expected. They get the verdict `known`, and don't fail a run.
# Each entry here is a fault of PyTorch itself. Its reproducer fails without goldmatrix.
# Those with `up_to: any` read the wrong memory, which may hold anything.
format: 1
issues:
  - case: ["ops::fmod[float32,*values=wide*", "ops::fmod[bfloat16,*values=wide*",
           "ops::remainder[float32,*values=wide*", "ops::remainder[bfloat16,*values=wide*"]
    kind: nonfinite
    cell: {torch: 2.13, cpu: [avx512, avx2]}
    reason: the vector loop of fmod and remainder gives NaN where the quotient overflows (pytorch 193753)
    reproducer: |
      import torch
      y = torch.full([67], 2.0**120).fmod(3 * 2.0**-20)
      assert (y == 2.0**-20).all(), y

  - case: ["ops::erf[bfloat16,*values=tiny*", "ops::erf[bfloat16,*values=wide*"]
    kind: values
    cell: {torch: 2.13, cpu: [avx512, avx2]}
    reason: the vector loop of erf gives 0 for a tiny bfloat16 value
    reproducer: |
      import torch
      y = torch.full([32], 1e-12).bfloat16().erf()
      assert (y > 1e-12).all(), y

  - case: ops::gelu[*,values=overflowed,*
    kind: [values, nonfinite]
    cell: {torch: 2.13, cpu: avx512}
    reason: gelu of infinity is NaN, in all but the smallest tensors
    reproducer: |
      import torch
      y = torch.nn.functional.gelu(torch.full([67], torch.inf))
      assert y.isinf().all(), y

  - case: ops::gelu[*,out=*
    kind: [values, nonfinite, invariant]
    up_to: any
    cell: {torch: 2.13, cpu: &any [avx512, avx2, generic]}
    reason: gelu takes out= for contiguous
    reproducer: |
      import torch; x = torch.randn(8, 9)
      y = torch.nn.functional.gelu(x, out=torch.zeros(9, 8).t())
      torch.testing.assert_close(y, torch.nn.functional.gelu(x))

  - case: ["ops::median[*,option=first,*x=expanded*", "ops::median[*,option=last,*x=broadcast*"]
    output: [y, y.*]
    kind: [values, nonfinite]
    up_to: any
    cell: {torch: 2.13, cpu: *any}
    reason: median along a dimension of stride 0 returns uninitialised memory
    reproducer: |
      import torch
      y = torch.tensor([[1.0], [2.0], [3.0]]).expand(3, 67).median(1).values
      assert y.tolist() == [1, 2, 3], y

  - case: ["ops::int8_mm[*=expanded*", "ops::int8_mm[*=broadcast*", "ops::int8_mm[*=overlapping*"]
    kind: values
    up_to: any
    cell: {torch: 2.13, cpu: *any}
    reason: on a CPU with VNNI, _int_mm returns uninitialised memory if an operand's rows overlap
    reproducer: |
      import torch
      y = torch._int_mm(torch.ones(1, 8).char().expand(17, 8), torch.ones(8, 8).char())
      assert (y == 8).all(), y

  - case: ["ops::matmul_folded[*,out=transposed]", "ops::matmul_folded[*,out=sliced]"]
    kind: raised
    message: must match the size of tensor b
    cell: {torch: [2.11, 2.13]}
    reason: matmul of a batch and a matrix raises if out= is not contiguous
    reproducer: |
      import torch
      out = torch.empty(2, 4, 3).transpose(1, 2)
      torch.matmul(torch.ones(2, 3, 5), torch.ones(5, 4), out=out)

  - case: ops::batch_norm*form=backward,x=channels_last,weight=sliced,*grad=channels_last]
    output: [dx*, dweight]
    kind: [values, nonfinite]
    up_to: any
    cell: {torch: 2.13, cpu: *any}
    reason: the channels-last gradient of batch_norm ignores the strides of its weight and statistics
    reproducer: |
      import torch; x = torch.randn(2, 4, 5, 3).permute(0, 3, 1, 2).requires_grad_(); w = torch.arange(6.0)[::2]
      dx = lambda w: torch.autograd.grad(torch.nn.functional.batch_norm(x, None, None, w, None, True), x, x**2)
      torch.testing.assert_close(dx(w), dx(w.clone()))

  - case: ops::instance_norm[*,size=sample,*grad=channels_last]
    output: [dx*, dweight, dbias]
    kind: values
    up_to: 4
    cell: {torch: 2.13, cpu: *any}
    reason: for one sample, the gradient of instance_norm takes a channels-last gradient for contiguous
    reproducer: |
      import torch; x, g = torch.randn(1, 3, 4, 5).requires_grad_(), torch.randn(1, 4, 5, 3).permute(0, 3, 1, 2)
      dx = lambda g: torch.autograd.grad(torch.nn.functional.instance_norm(x), x, g)
      torch.testing.assert_close(dx(g), dx(g.contiguous()))

  - case: large::batch_norm[float32,option=train,size=large,values=far,form=forward,x=channels_last]
    kind: values
    up_to: 4
    cell: {torch: 2.13, cpu: *any}
    reason: channels-last batch_norm adds up a whole channel in one float32 for each thread
    reproducer: |
      import torch; torch.set_num_threads(2); x = torch.randn(64, 256, 256, 4).permute(0, 3, 1, 2) + 100
      norm = lambda x: torch.nn.functional.batch_norm(x, None, None, training=True)
      torch.testing.assert_close(norm(x), norm(x.contiguous()), rtol=0, atol=0.01)

  - case: ["ops::group_norm[float32,*values=far,*x=channels_last*", "large::group_norm[float32,*values=far,*x=channels_last*"]
    kind: [values, nonfinite]
    up_to: 1000  # a variance of zero makes the values 1/√eps times too large
    cell: {torch: 2.13, cpu: *any}
    reason: channels-last group_norm takes the variance as E[x²] − E[x]², which cancels far from zero
    reproducer: |
      import torch; torch.manual_seed(0); x = torch.randn(2, 5, 9, 35).permute(0, 3, 1, 2) / 2 + 300
      norm = lambda x: torch.nn.functional.group_norm(x, 1)
      torch.testing.assert_close(norm(x), norm(x.contiguous()), rtol=0, atol=0.005)

  - case: ["ops::layer_norm[*16,size=tall,*form=backward*", "ops::layer_norm[*16,size=block,*form=backward*",
           "large::layer_norm[*16,*form=backward*"]
    output: [dweight, dbias]
    kind: values
    cell: {torch: 2.13, cpu: *any}
    reason: layer_norm adds up the gradients of its weight and bias in half precision
    reproducer: |
      import torch; torch.set_num_threads(2); layer = torch.nn.LayerNorm(8).bfloat16()
      layer(torch.randn(5000, 8).bfloat16()).sum().backward()
      assert (layer.bias.grad > 4900).all(), layer.bias.grad

  - case: large::norm[float32,option=all,size=large,values=far,*
    kind: values
    cell: {torch: 2.13, cpu: *any}
    reason: norm adds millions of squares in a plain float32 loop, where sum would keep 3 more digits
    reproducer: |
      import torch
      x = torch.randn(2**21) / 2 + 300
      torch.testing.assert_close(x.norm(), x.square().sum().sqrt(), rtol=1e-4, atol=0)

  - case: ops::interpolate_*_antialias[*,option=down,size=narrow,*
    kind: values
    up_to: 4
    cell: {torch: 2.13, cpu: *any}
    reason: antialiased interpolation to a width of 1 and another height is wrong
    reproducer: |
      import torch; x = torch.randn(1, 1, 9, 2)
      down = lambda x, size: torch.nn.functional.interpolate(x, size, mode="bilinear", antialias=True)
      torch.testing.assert_close(down(x, (5, 1)), down(x.mT.contiguous(), (1, 5)).mT)

  - case: ["ops::scaled_dot_product_attention[*,q=overlapping*", "ops::attention_*,q=overlapping*"]
    kind: [values, nonfinite]
    up_to: any
    cell: {torch: 2.13, cpu: *any}
    reason: fused attention is wrong for a query whose rows overlap, as those of unfold do
    reproducer: |
      import torch; q, k = torch.randn(12).unfold(0, 8, 1)[None, None], torch.randn(1, 1, 7, 8)
      attend = lambda q: torch.nn.functional.scaled_dot_product_attention(q, k, k)
      torch.testing.assert_close(attend(q), attend(q.contiguous()))

  - case: ["ops::scaled_dot_product_attention[*,option=unmasked,size=one,values=nan,*",
           "ops::scaled_dot_product_attention[*,option=unmasked,size=short,values=nan,*",
           "ops::scaled_dot_product_attention[*,option=causal,size=short,values=nan,*"]
    kind: nonfinite
    cell: {torch: 2.13, cpu: *any}
    reason: with fewer keys than a vector holds, fused attention turns a NaN in the query into zeros
    reproducer: |
      import torch; q, k = torch.full([1, 1, 1, 8], torch.nan), torch.randn(1, 1, 3, 8)
      y = torch.nn.functional.scaled_dot_product_attention(q, k, k)
      assert y.isnan().all(), y

  - case: ["ops::cross_entropy_smoothed[float16,*", "ops::cross_entropy_soft[float16,option=mean,size=block,*"]
    output: y
    kind: nonfinite
    cell: {torch: 2.13}
    reason: with label smoothing or soft targets, cross_entropy overflows float16 before it divides its sum
    reproducer: |
      import torch; x, target = torch.zeros(256, 160).half(), torch.zeros(256).long()
      y = torch.nn.functional.cross_entropy(x, target, label_smoothing=0.1)
      assert y.isfinite(), y

  - case: models::encoder_layer_inference[*,mask=additive]
    output: fused
    kind: [values, nonfinite]
    cell: {torch: [2.11, 2.13]}
    reason: the fused path of TransformerEncoderLayer takes an additive mask for a boolean one (pytorch 118628)
    reproducer: |
      import torch; layer = torch.nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
      x, mask = torch.randn(1, 5, 8), torch.randn(5, 5)
      torch.testing.assert_close(torch.no_grad()(layer)(x, mask), layer(x, mask))
