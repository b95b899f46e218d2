"""What `run`, `chat`, `batch` and `history` share: conversations, their files, and the model that answers."""
