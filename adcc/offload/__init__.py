"""Maps parallel loops to threads and vector lanes. Internal."""
