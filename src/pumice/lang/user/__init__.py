"""The language as users write it: with promotion, signed positions and checked bounds."""
