"""Two runs side by side. Each is reduced to a `Run`, which a trace and a baseline file can both supply."""
