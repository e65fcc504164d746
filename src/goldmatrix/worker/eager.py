"""Turns torch.compile off for a while."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, Iterator

import torch


@contextlib.contextmanager
def eager() -> Iterator[None]:
    """A compiled reference would share the compiler's bugs, and compiled code hides its operators."""
    with contextlib.ExitStack() as stack:
        # The variable covers functions compiled from now on, without the seconds that importing Dynamo takes.
        stack.enter_context(_variable("TORCHDYNAMO_DISABLE", "1"))
        if frames := sys.modules.get("torch._dynamo.eval_frame"):
            if set_stance := getattr(getattr(torch, "compiler", None), "set_stance", None):
                stack.enter_context(set_stance("force_eager"))
            else:
                from unittest import mock

                # config.disable would make the compiler skip those functions for good, in later cases too.
                native = torch._C._dynamo.eval_frame
                install = native.set_eval_frame

                def install_nothing(_: object) -> Any:
                    return install(None)

                for module in (frames, native):
                    patch = mock.patch.object(module, "set_eval_frame", install_nothing, create=True)
                    stack.enter_context(patch)
        yield


@contextlib.contextmanager
def _variable(name: str, value: str) -> Iterator[None]:
    """Sets an environment variable. mock.patch.dict rewrites all of them, which costs the ops suite 8%."""
    before = os.environ.get(name)
    os.environ[name] = value
    try:
        yield
    finally:
        if before is None:
            del os.environ[name]
        else:
            os.environ[name] = before
