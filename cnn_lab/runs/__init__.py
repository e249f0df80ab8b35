"""The stored formats of runs and sweeps. Reading one executes nothing from it."""
