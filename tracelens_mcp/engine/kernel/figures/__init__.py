"""What hardware counters give, one module a vendor."""
