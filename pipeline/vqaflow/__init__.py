"""A workflow for Visual Question Answering research."""

import os

# torch 2.14 compiles some CUDA operations with Triton, which crashes on a node without a C compiler and Python.h.
os.environ.setdefault("TORCH_DISABLE_NATIVE_JIT", "1")
