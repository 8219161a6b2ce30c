"""The flash attention template."""
