"""The task: whether an image has one label or several, and all that follows from that."""

from cnn_lab.task.tasks import Task, make_task

__all__ = ["Task", "make_task"]
