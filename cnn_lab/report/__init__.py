"""Read finished runs: rank them, and draw their pages."""
