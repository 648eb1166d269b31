"""Questions answered from a view of a trace."""
