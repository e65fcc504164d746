# Failures that are expected. They get the verdict `known`, and don't fail a run.
format: 1
issues:
#  - case: mine::attention[bfloat16,*]
#    output: dq
#    kind: values    # or nonfinite, shape, dtype, missing, extra, invariant, raised, crash, timeout
#    cell: {gpu: a100, cudnn: ">=9.1,<9.5"}
#    reason: fixed in cuDNN 9.5
#    expires: 2027-06-30
