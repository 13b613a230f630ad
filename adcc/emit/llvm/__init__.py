"""Offloaded IR to LLVM IR. Internal."""
