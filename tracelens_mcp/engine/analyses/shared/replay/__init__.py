"""Predicts what a change saves end to end, by replaying the recording's dependency graph with other durations.

Read the modules in this order:

- `change`: a `ReplayChange` says what to speed up, remove or stop waiting for.
- `submissions`: the order in which the host submitted the GPU's work, and the driver's launch queue.
- `dependencies`: which GPU events waited for other streams, and where the host waited for the GPU.
- `graph`: those dependencies as a graph whose unchanged replay gives every measured time.
- `solver`: applies changes to the graph and replays it.
- `longest_paths`: the two fast ways in which the solver works out each node's time.
- `step_timer`: reads the wall time and the time of a step off a replay.
- `step_time`: `predict_steps` is the entry point, and `unprofiled_step` takes the profiler's cost out.
- `warm_step`: takes the warm-up out too, where every recorded step has some.
- `critical_path`: the chain of work that sets a replay's total.

To replay a new kind of change, add a field to `ReplayChange`, apply it in `solver.weights_of`, and bound what it can
save in `solver._saving_bound_ns`.
"""
