"""The pass that fuses attention, and its gradients."""
