"""The kernel templates. Each takes its loads and stores from a `Formula`."""
