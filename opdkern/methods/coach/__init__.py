"""LLM-as-a-Coach (Ye et al., arXiv 2607.18110): a coach's advice conditions the teacher, which the policy imitates."""

from opdkern.methods.coach.context import TeacherPrompts
from opdkern.methods.coach.objectives import Coached, CoachedOPD, RubricGRPO
from opdkern.methods.coach.review import CoachError, Example, FailureWatch, Review, Reviewer

__all__ = [
    "CoachError",
    "Coached",
    "CoachedOPD",
    "Example",
    "FailureWatch",
    "Review",
    "Reviewer",
    "RubricGRPO",
    "TeacherPrompts",
]
