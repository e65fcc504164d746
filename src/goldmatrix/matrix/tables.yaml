# What goldmatrix knows of GPUs and PyTorch releases. A matrix.yaml can add rows under the same two keys.

gpus:
  v100: {capability: 7.0}
  t4: {capability: 7.5}
  a100: {capability: 8.0}
  a30: {capability: 8.0}
  a2: {capability: 8.6}
  a40: {capability: 8.6}
  a6000: {capability: 8.6}
  rtx3090: {capability: 8.6}
  l4: {capability: 8.9}
  l40s: {capability: 8.9}
  rtx4090: {capability: 8.9}
  h100: {capability: 9.0}
  h200: {capability: 9.0}
  gh200: {capability: 9.0}
  b200: {capability: 10.0}
  rtx5090: {capability: 12.0}

# The first CUDA toolkit that compiles for a capability. A GPU also runs code for a lower minor capability.
first_cuda: {7.0: 9.0, 7.5: 10.0, 8.0: 11.0, 8.6: 11.1, 8.9: 11.8, 9.0: 11.8, 10.0: 12.8, 12.0: 12.8}

# NVIDIA's devel images, for source builds: the last patch release, an Ubuntu that it exists for, and its Python.
cuda_images:
  11.0.3: &bionic
    ubuntu: 18.04
    python: 3.8
    # The cuDNN and NCCL of those years are in a repository that the images have turned off.
    apt:
      url: https://developer.download.nvidia.com/compute/machine-learning/repos/ubuntu1804/x86_64
      key: https://developer.download.nvidia.com/compute/machine-learning/repos/ubuntu1804/x86_64/7fa2af80.pub
  11.1.1: *bionic
  11.2.2: &focal {ubuntu: 20.04, python: 3.8}
  11.3.1: *focal
  11.4.3: *focal
  11.5.2: *focal
  11.6.2: *focal
  11.7.1: &jammy {ubuntu: 22.04, python: 3.10}
  11.8.0: *jammy
  12.0.1: *jammy
  12.1.1: *jammy
  12.2.2: *jammy
  12.3.2: *jammy
  12.4.1: *jammy
  12.5.1: &noble {ubuntu: 24.04, python: 3.12}
  12.6.3: *noble
  12.8.1: *noble
  12.9.1: *noble
  13.0.2: *noble
  13.1.2: *noble
  13.2.1: *noble

# The oldest driver for each major version of CUDA.
first_driver: {10: 440.33, 11: 450.80.02, 12: 525, 13: 580}

# Linux x86-64 wheels, by their CUDA version. `fixed` lists the libraries that can't be replaced.
releases:
  1.7.1:
    python: [3.8, 3.9]
    wheels:
      9.2: {cudnn: 7.6.3, nccl: 2.7.8, sm: [37, 50, 60, 70], fixed: [cudnn, nccl]}
      10.1: {cudnn: 7.6.3, nccl: 2.7.8, sm: [37, 50, 60, 70, 75], fixed: [cudnn, nccl]}
      10.2: {cudnn: 7.6.5, nccl: 2.7.8, sm: [37, 50, 60, 70, 75], fixed: [cudnn, nccl], pypi: true}
      11.0: {cudnn: 8.0.5, nccl: 2.7.8, sm: [37, 50, 60, 70, 75, 80], fixed: [cudnn, nccl]}
  1.9.0:
    python: [3.8, 3.9]
    wheels:
      10.2: {cudnn: 7.6.5, nccl: 2.7.8, sm: [37, 50, 60, 70], fixed: [cudnn, nccl], pypi: true}
      11.1: {cudnn: 8.0.5, nccl: 2.7.8, sm: &to86 [37, 50, 60, 70, 75, 80, 86], fixed: [cudnn, nccl]}
  1.13.1:
    python: [3.10, 3.9, 3.8]
    wheels:
      11.6: {cudnn: 8.3.2.44, nccl: 2.14.3, sm: *to86, fixed: [cudnn, nccl]}
      11.7: {cudnn: 8.5.0.96, nccl: 2.14.3, sm: *to86, fixed: [nccl], pypi: true}
  2.0.1:
    python: [3.11, 3.10, 3.9, 3.8]
    wheels:
      11.7: {cudnn: 8.5.0.96, nccl: 2.14.3, sm: *to86, pypi: true}
      11.8: {cudnn: 8.7.0.84, nccl: 2.14.3, sm: &kepler_to90 [37, 50, 60, 70, 75, 80, 86, 90], fixed: [cudnn, nccl]}
  2.4.1:
    python: [3.11, 3.12, 3.10, 3.9, 3.8]
    wheels:
      11.8: {cudnn: 9.1.0.70, nccl: 2.20.5, sm: *kepler_to90}
      12.1: {cudnn: 9.1.0.70, nccl: 2.20.5, sm: &to90 [50, 60, 70, 75, 80, 86, 90], pypi: true}
      12.4: {cudnn: 9.1.0.70, nccl: 2.20.5, sm: *to90}
  2.7.1:
    python: [3.11, 3.12, 3.13, 3.10, 3.9]
    wheels:
      11.8: {cudnn: 9.1.0.70, nccl: 2.21.5, sm: *kepler_to90}
      12.6: {cudnn: 9.5.1.17, nccl: 2.26.2, sm: *to90, pypi: true}
      12.8: {cudnn: 9.7.1.26, nccl: 2.26.2, sm: &to120 [75, 80, 86, 90, 100, 120]}
  2.9.1:
    python: &current [3.11, 3.12, 3.13, 3.14, 3.10]
    wheels:
      12.6: {cudnn: 9.10.2.21, nccl: 2.27.5, sm: *to90}
      12.8: {cudnn: 9.10.2.21, nccl: 2.27.5, sm: [70, 75, 80, 86, 90, 100, 120], pypi: true}
      13.0: {cudnn: 9.13.0.50, nccl: 2.27.7, sm: *to120}
  2.11.0:
    python: *current
    wheels:
      12.6: {cudnn: 9.10.2.21, nccl: 2.28.9, sm: *to90}
      12.8: {cudnn: 9.19.0.56, nccl: 2.28.9, sm: *to120}
      13.0: {cudnn: 9.19.0.56, nccl: 2.28.9, sm: *to120, pypi: true}
  2.13.0:
    python: *current
    source_needs_cuda: 12.1
    wheels:
      12.6: {cudnn: 9.10.2.21, nccl: 2.29.3, sm: *to90}
      12.9: {sm: *to120}
      13.0: {cudnn: 9.20.0.48, nccl: 2.29.7, sm: *to120, pypi: true}
      13.2: {cudnn: 9.20.0.48, nccl: 2.29.7, sm: *to120}
