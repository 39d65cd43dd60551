"""The centre in Redis, and the private server that a run starts if it is given none."""
