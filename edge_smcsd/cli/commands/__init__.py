"""A module for each command but `chat`."""
