"""The HTTP server: other programs' APIs as thin translations onto the Python API."""
