"""The control link between the driver and the workers, and the collectives between workers."""
