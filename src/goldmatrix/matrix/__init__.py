"""Reads matrix.yaml and expands it into cells."""

from goldmatrix.matrix.plan import Matrix, find_matrix, require_matrix, runner_in_id
from goldmatrix.matrix.resolve import can_exist, emulated
from goldmatrix.matrix.runner import Runner
from goldmatrix.matrix.schema import Images, MatrixFile, Source, Worker, json_schema
from goldmatrix.matrix.select import Selector
from goldmatrix.matrix.tables import Tables, cuda_image, first_driver
from goldmatrix.matrix.values import modules_of_one_stack
from goldmatrix.matrix.variant import VARIANT_FILE, Variant
