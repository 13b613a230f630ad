"""The passes in order, for each target, and what the runtime needs to know about their products."""
