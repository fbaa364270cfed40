"""The public operations: argument checks and gradient rules, in terms of steps."""
