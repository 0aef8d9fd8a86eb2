"""Runs many tasks under one budget. Session ids are derived from the tasks, so the journal records the progress."""

from doorkeep.batch.scheduler import Batch
from doorkeep.batch.tasks import Task, read_tasks

__all__ = ["Batch", "Task", "read_tasks"]
