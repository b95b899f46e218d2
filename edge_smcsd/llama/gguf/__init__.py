"""GGUF files, before any model is loaded from them."""
