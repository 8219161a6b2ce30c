"""Partitions a segment over several devices."""
