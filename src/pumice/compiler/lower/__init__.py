"""Fuses a graph's nodes into groups, and lowers each group to a kernel template."""
