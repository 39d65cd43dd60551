"""Trial steps that find out how a model's metrics, state and padding behave."""
