"""Memory, compiled code, threads and recorded launches. Internal."""
