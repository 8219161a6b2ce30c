"""Rewrites of the graph, which `plan/plan.py` applies in order before fusion."""
