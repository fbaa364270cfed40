"""What a step computes, as typed and hashable values, with its formulas and its XLA path."""
