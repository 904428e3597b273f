"""How often each kind of 95% interval holds a known truth."""
