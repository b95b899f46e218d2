"""The HTTP server: OpenAI and Ollama routes as thin translations onto the Python API."""
