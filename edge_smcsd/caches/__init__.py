"""Which sequence slots hold which tokens: forking, rolling back, and reusing a prefix."""
