"""The sources of the vector kernels. simd.h has the instruction sets, and library.cpp the entry points."""
