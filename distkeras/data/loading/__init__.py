"""One worker's rows: how they arrive, where they are kept, and the batches drawn from them."""
