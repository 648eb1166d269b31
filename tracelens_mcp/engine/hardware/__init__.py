"""GPU models: their peaks, and recognising them in a trace."""
