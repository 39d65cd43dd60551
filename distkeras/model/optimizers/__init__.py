"""What a run knows of Keras's optimizers, and the changes that it makes to the workers' own."""
