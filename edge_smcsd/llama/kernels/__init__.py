"""Optional matrix and attention kernels for a few rows on x86, compiled on first use and plugged into llama.cpp."""
