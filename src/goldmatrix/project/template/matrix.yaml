# yaml-language-server: $schema=matrix.schema.json
format: 1

# Without a store, packs go to golden/packs.
# store: s3://goldens/pytorch

# With a history, reports say which failures are new.
# history: s3://goldens/history

suites: [smoke, mine]

# Each block is the product of its axes. `goldmatrix plan` lists the cells.
matrix:
  - cpu: [avx2, generic]
    torch: 2.13.0

  - gpu: [a100, rtx3090, h100]
    torch: 2.13.0
    cuda: 12.6
    precision: [default, strict, tf32]
