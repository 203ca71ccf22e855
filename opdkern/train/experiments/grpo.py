"""Task reward alone: the experiment of distillation, with no teacher."""

from opdkern.train.experiments.opd import OPDExperiment

build = OPDExperiment
