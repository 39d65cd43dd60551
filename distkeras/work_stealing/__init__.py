"""Fast asynchronous workers take over windows from slow ones, and fetch the rows for them."""
