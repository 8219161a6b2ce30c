"""The `Array` class, and how arrays are made, viewed, assigned to and recorded."""
