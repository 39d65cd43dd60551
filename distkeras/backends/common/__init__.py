"""The replicas, written once in Keras's own operations. What differs between backends is in their `Engine`."""
