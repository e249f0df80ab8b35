"""The machine and the process: hardware, signals, files, the console and errors."""
