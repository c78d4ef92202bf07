"""What a task of your own is written with."""

from .data.behaviours import Behaviour, Labels, Metric, Predictions
from .data.tasks import TABLES, WRAPPED, Task, Tokens, since, where

__all__ = ["TABLES", "WRAPPED", "Behaviour", "Labels", "Metric", "Predictions", "Task", "Tokens", "since", "where"]
