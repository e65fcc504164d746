import torch

from goldmatrix import Context, case


@case(dtypes=["float32", "bfloat16"], params={"width": [64, 512]})
def mlp(t: Context, width: int) -> object:
    net = t.module(torch.nn.Linear(width, 32))
    x = t.randn(8, width).requires_grad_()
    y = torch.tanh(net(x))
    y.backward(t.randn(8, 32))
    return {"y": y, "dx": x.grad}
