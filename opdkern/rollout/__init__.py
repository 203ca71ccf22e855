"""Models at work: sampling responses, packing them, and scoring them."""

from opdkern.rollout.model import LanguageModel
from opdkern.rollout.packing import Batch, pack
from opdkern.rollout.sampler import StudentSampler, TransformersEngine, TransformersSampler
from opdkern.rollout.teacher import LocalTeacher
from opdkern.rollout.types import Engine, Rollout, Sampler, Teacher, Trace

__all__ = [
    "Batch",
    "Engine",
    "LanguageModel",
    "LocalTeacher",
    "Rollout",
    "Sampler",
    "StudentSampler",
    "Teacher",
    "Trace",
    "TransformersEngine",
    "TransformersSampler",
    "pack",
]
