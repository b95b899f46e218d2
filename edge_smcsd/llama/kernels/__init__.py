"""Optional CPU kernels for a few rows, on x86 and ARM. They are compiled on first use and plugged into llama.cpp."""
