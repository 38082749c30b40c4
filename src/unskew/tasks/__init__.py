"""What a label is. Each task has one file here, and nothing else knows the tasks by name."""

from unskew.tasks.task import TASKS, Task

__all__ = ["TASKS", "Task"]
