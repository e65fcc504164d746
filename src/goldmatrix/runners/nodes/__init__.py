"""A run on several nodes. The first node is its controller, and the others start workers for it."""

from goldmatrix.runners.nodes.meeting import FirstNode, NodeStack, OtherNodes, Request
from goldmatrix.runners.nodes.place import Place, node_name, place_in_job, place_under_launcher

__all__ = [
    "FirstNode",
    "NodeStack",
    "OtherNodes",
    "Place",
    "Request",
    "node_name",
    "place_in_job",
    "place_under_launcher",
]
