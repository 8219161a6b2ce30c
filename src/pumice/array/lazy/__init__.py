"""What arrays have recorded, and how, where and when it runs."""
