"""Tool calls: offering tools, the formats of calls, reading them, and holding them to their schemas."""
