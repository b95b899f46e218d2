"""The public API: `load`, `LLM` and `Reply`."""
