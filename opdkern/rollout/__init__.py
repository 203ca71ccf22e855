"""Models at work: sampling responses, packing them, and scoring them."""

from opdkern.rollout.model import LanguageModel
from opdkern.rollout.packing import Batch, pack
from opdkern.rollout.sampler import TransformersSampler
from opdkern.rollout.teacher import LocalTeacher
from opdkern.rollout.types import Rollout, Sampler, Teacher

__all__ = ["Batch", "LanguageModel", "LocalTeacher", "Rollout", "Sampler", "Teacher", "TransformersSampler", "pack"]
