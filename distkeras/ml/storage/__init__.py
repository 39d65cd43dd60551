"""A Spark ML stage as it is saved."""
