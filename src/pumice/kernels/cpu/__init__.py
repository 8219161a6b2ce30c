"""The templates for a CPU. A workgroup is one vector, and loops over its share of the work."""
