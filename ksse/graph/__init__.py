"""Interaction graphs: quasi-cyclic ones, their text format, and any other."""

from ksse.graph.construction import qc_graph
from ksse.graph.general import Graph
from ksse.graph.quasi_cyclic import QCGraph
from ksse.graph.text_format import read_qc, write_qc

__all__ = ["Graph", "QCGraph", "qc_graph", "read_qc", "write_qc"]
