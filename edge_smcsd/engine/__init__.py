"""Runs many replies at once on one thread. It knows models only through `caches.model`, so it runs on toy models."""
