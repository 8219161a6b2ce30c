"""Runs one segment on one device: with NumPy, or by replaying a plan's commands on a GPU."""
