"""The replica of AllReduce: one step of the model, divided over the workers as a `Split` says."""
