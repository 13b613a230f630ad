"""What the commands do: find kernel files, run each in a process of its own, and compile, print or launch kernels.

`failures`, `project`, `isolation`, `outputs` and `session` import neither NumPy nor LLVM.
"""
