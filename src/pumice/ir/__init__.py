"""The kernel IR: structured, typed, and the same for every back end."""
