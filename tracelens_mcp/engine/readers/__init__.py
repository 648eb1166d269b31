"""One reader per profiler format; each yields the tables of `trace.tables`."""
