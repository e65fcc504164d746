"""Installed as torch/__init__.py."""

import ctypes
import json
from pathlib import Path

import six

versions = ctypes.CDLL(str(Path(__file__).with_name("libversions.so")))
record = json.loads(Path(__file__).with_name("record.json").read_text())
record["compiled"] = [versions.compiled_cudnn(), versions.compiled_nccl()]
record["loaded"] = [versions.loaded_cudnn(), versions.loaded_nccl()]
six.print_(json.dumps(record))
