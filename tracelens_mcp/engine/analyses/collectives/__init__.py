"""Communication between ranks.

`table` describes one rank's collectives, and `survey` cuts that down to what the job needs. `meetings` pairs the
surveys, on one clock, and says who waited for whom. `stragglers`, `lateness` and `parallelism` interpret the waits,
and `report` gives the result.
"""
