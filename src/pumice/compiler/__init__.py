"""Turns a graph into a plan: `passes/` rewrite it, `lower/` fuses it, and `plan/` schedules it."""
