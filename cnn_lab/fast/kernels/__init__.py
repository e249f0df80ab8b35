"""Faster equivalents of single layers and short chains of them, compiled for this CPU."""
