"""gradd.plan: it measures a model for libgradd's planner. See docs/planning.md."""

from .answer import Plan
from .asking import plan

__all__ = ["Plan", "plan"]
