"""What a run knows of a Keras model: its variables, its step, its inputs and its optimizers."""
