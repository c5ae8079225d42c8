"""One package or module for each way to run a step. `runtime.backend` is their interface."""
