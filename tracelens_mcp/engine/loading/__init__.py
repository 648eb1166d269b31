"""From a path to linked tables: the parser processes, the cache and jobs of several ranks."""
