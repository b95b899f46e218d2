"""Chat templates: running one, finding out what it does, and keeping users' text apart from its markers."""
