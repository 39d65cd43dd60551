"""Finds the fastest way to take a step of AllReduce that a trial shows to be the step of `fit`."""
