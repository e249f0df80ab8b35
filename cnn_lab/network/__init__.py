"""A block list becomes named torch modules."""

from cnn_lab.network.network import Network

__all__ = ["Network"]
