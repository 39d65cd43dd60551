"""Runs the workers as the tasks of one Spark job, and replaces those that are lost."""
