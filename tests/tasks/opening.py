from unet_star import Options, Sampling
from unet_star.study.perturbation import Perturbation
from unet_star.study.segmenter import open_model
from unet_star.study.study import Study
from unet_star.tasks.segmentation.assessment.design import Design
from unet_star.tasks.segmentation.assessment.experiment import Experiment


def study_of(model, image, options=None, preprocessing=None, deployment=None, mask=None):
    return Study.open(open_model(model, preprocessing, deployment), image, options or Options(workers=1), mask)


def experiment_on(study, perturb, design=None):
    return Experiment.of(study, Perturbation.on(study.subject, perturb), design or Design(Sampling()))
