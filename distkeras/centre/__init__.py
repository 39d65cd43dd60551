"""The centre: the weights that asynchronous workers share, as in a parameter server."""
