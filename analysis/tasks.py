"""What a task of your own is written with."""

from .data.behaviours import Behaviour, Labels, Metric, Predictions
from .data.tasks import Scope, Shift, Task, Tokens, since, where
from .line_breaking.tables import TABLES
from .line_breaking.task import WRAPPED

__all__ = [
    "TABLES",
    "WRAPPED",
    "Behaviour",
    "Labels",
    "Metric",
    "Predictions",
    "Scope",
    "Shift",
    "Task",
    "Tokens",
    "since",
    "where",
]
