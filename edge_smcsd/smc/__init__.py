"""The mathematics alone; start at `round`. p is the target's distribution, q a proposer's, π the taken token's."""
