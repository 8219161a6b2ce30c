"""What every other folder shares: dtypes, symbolic sizes, errors and counters."""
