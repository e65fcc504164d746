"""A runtime is what a cell's worker runs in: a container, a venv, or an installed interpreter."""

from goldmatrix.runtimes.base import Launch, Poll, Runtime, Say, last_lines, short_digest
from goldmatrix.runtimes.engines.apptainer import Apptainer, is_sif
from goldmatrix.runtimes.engines.base import Builder, Container, Engine
from goldmatrix.runtimes.engines.docker_engine import Docker
from goldmatrix.runtimes.engines.podman import Podman
from goldmatrix.runtimes.images.checkout import Checkout
from goldmatrix.runtimes.images.commits import commits_between
from goldmatrix.runtimes.images.pip_recipe import PipRecipe
from goldmatrix.runtimes.images.provider import ImageProvider, Recipe, image_name, known_content, recipe_of
from goldmatrix.runtimes.images.requirements import with_requirements
from goldmatrix.runtimes.images.source_recipe import SourceRecipe
from goldmatrix.runtimes.images.toolchain import AptRepository, Toolchain
from goldmatrix.runtimes.interpreter import Interpreter
from goldmatrix.runtimes.modules import Modules
from goldmatrix.runtimes.packages import Index, Packages
from goldmatrix.runtimes.process import ask, usable_cores
from goldmatrix.runtimes.venv import find_python, prepare_venv
