"""Placement on the graph, the solve, and blocks of queries."""
