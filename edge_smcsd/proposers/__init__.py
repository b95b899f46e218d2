"""The sources of tokens for the target to check. Each implements `planning.proposer.Proposer`."""
