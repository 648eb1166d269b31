"""Rules that turn analyses into ranked advice."""
