"""A script that times one op of a trace by itself."""
