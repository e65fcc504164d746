# What each target's hardware may do. goldmatrix derives every output's tolerance from this.
format: 1

# Every entry that covers a target applies, in order. With none, a target does IEEE arithmetic.
arithmetic:
  # Tensor cores truncate their sums, and cuBLAS may add partial sums in half precision.
  - architecture: [sm70+, gfx*]
    tensor_cores: true
    half_reductions: true
  # TF32 keeps 11 significand bits of each operand.
  - architecture: [sm80+, gfx94*]
    precision: [tf32conv, tf32]
    convolution_bits: 11
  - architecture: [sm80+, gfx94*]
    precision: tf32
    matmul_bits: 11

limits:
  element: 10         # standard deviations of honest rounding that one element may be off by
  rms: 3              # the same, for the RMS error of a large output
  inconclusive: 0.25  # an RMS limit past this share of the output's own RMS proves little

# For outputs that have no envelope. The limit is rtol × |expected| + rms × the output's RMS.
fixed:
  float64: {rtol: 1e-11, rms: 1e-11}
  float32: {rtol: 5e-5, rms: 5e-5}
  tf32: {rtol: 1e-2, rms: 1e-2}
  float16: {rtol: 1e-2, rms: 1e-2}
  bfloat16: {rtol: 8e-2, rms: 8e-2}

# Fixed rules that replace the derived tolerance. The last one that matches wins.
overrides:
#  - architecture: sm80+
#    case: mine::decoder[float32,*]
#    output: logits
#    rtol: 1e-3
#    atol: 1e-5
#    reason: our release criterion
