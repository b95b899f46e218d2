"""The command line. Commands import llama.cpp and numba only when they run, so that --help is quick."""
