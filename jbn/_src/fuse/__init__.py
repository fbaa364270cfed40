"""`jbn.fuse`: a traced program becomes a graph, and the graph becomes jbn's operations.

A mark on a node is only another way to compute it. Where none pays, its own equation runs.
"""
