"""Histograms, quantiles, moments, and reductions that skip NaN."""
