"""The constants of Philox4x32-10 (Salmon, Moraes, Dror and Shaw, 2011)."""

ROUNDS = 10
MULTIPLIERS = (0xD2511F53, 0xCD9E8D57)
BUMPS = (0x9E3779B9, 0xBB67AE85)
"""Added to the two words of the key after each round."""
