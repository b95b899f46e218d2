"""What may crash llama.cpp is tried in a child process first."""
