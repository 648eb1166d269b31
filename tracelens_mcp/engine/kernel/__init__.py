"""Inside one kernel: thread traces, counters and occupancy."""
