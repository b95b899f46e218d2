"""The algorithm. It knows models only through `protocol`, so it runs on toy models without llama.cpp."""
