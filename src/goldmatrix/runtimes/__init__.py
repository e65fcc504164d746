"""What a cell runs in: a container, a venv, or an installed interpreter."""

from goldmatrix.runtimes.base import Launch, Poll, Runtime, Say, last_lines
from goldmatrix.runtimes.engines.apptainer import Apptainer, is_sif
from goldmatrix.runtimes.engines.base import Builder, Container, Engine
from goldmatrix.runtimes.engines.docker_engine import Docker
from goldmatrix.runtimes.engines.podman import Podman
from goldmatrix.runtimes.images.checkout import Checkout
from goldmatrix.runtimes.images.pip_recipe import PipRecipe
from goldmatrix.runtimes.images.source_recipe import SourceRecipe
from goldmatrix.runtimes.images.toolchain import AptRepository, Toolchain
from goldmatrix.runtimes.images.workshop import Recipe, Workshop, image_name, recipe_of
from goldmatrix.runtimes.interpreter import Interpreter
from goldmatrix.runtimes.packages import Index, Packages
from goldmatrix.runtimes.process import usable_cores
from goldmatrix.runtimes.venv import find_python, prepare_venv

__all__ = [
    "Apptainer",
    "AptRepository",
    "Builder",
    "Checkout",
    "Container",
    "Docker",
    "Engine",
    "Index",
    "Interpreter",
    "Launch",
    "Packages",
    "PipRecipe",
    "Podman",
    "Poll",
    "Recipe",
    "Runtime",
    "Say",
    "SourceRecipe",
    "Toolchain",
    "Workshop",
    "find_python",
    "image_name",
    "is_sif",
    "last_lines",
    "prepare_venv",
    "recipe_of",
    "usable_cores",
]
