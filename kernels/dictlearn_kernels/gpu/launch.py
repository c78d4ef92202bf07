"""Compiler options that all kernels share."""

# Without a stated limit, ptxas spills a few registers to fit one more program on a multiprocessor.
COMPILER_OPTIONS = {"maxnreg": 255, "enable_fp_fusion": True}
