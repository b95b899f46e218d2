"""Measuring speed and answer quality, through the public API."""
