"""`batch`: its inputs, the requests that they become, and its file of results."""
