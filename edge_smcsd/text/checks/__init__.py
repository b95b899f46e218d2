"""What a caller asks of an answer's text, and how a candidate measures up: own checks, rules and votes."""
