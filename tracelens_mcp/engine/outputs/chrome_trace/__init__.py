"""Linked tables, from any format, written as a torch.profiler trace that Perfetto opens and that loads again.

`ranks` and `selection` pick the rows, `tracks` places them, `events` and `header` spell them, and `writer` streams the
file. `merge` and `split` are the two exports. Only the tables are read, so nothing else of an input can leak.
"""
