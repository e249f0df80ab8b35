"""Plan a run, and train it in a folder."""
