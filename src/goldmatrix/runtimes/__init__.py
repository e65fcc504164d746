"""What a cell runs in: a container, a venv, or an installed interpreter."""

from goldmatrix.runtimes.base import Launch, Poll, Runtime, Say, last_lines
from goldmatrix.runtimes.docker_engine import connect
from goldmatrix.runtimes.images import ImageBuilder
from goldmatrix.runtimes.interpreter import Interpreter
from goldmatrix.runtimes.packages import Packages
from goldmatrix.runtimes.venv import find_python, prepare_venv

__all__ = [
    "ImageBuilder",
    "Interpreter",
    "Launch",
    "Packages",
    "Poll",
    "Runtime",
    "Say",
    "connect",
    "find_python",
    "last_lines",
    "prepare_venv",
]
