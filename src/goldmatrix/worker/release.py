"""What this release of torch can do."""

import torch

# Before torch 2.0, dispatch modes are missing or work too differently.
HAS_DISPATCH_MODES = int(torch.__version__.split(".")[0]) >= 2
