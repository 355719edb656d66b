# vqaflow's workflow, for the studies in this directory. Add your own rules below.

from vqaflow.workflow import SNAKEFILE


include: SNAKEFILE


rule study:
    """Build the study's products. Add the outputs of your own rules here."""
    default_target: True
    input:
        rules.all.input,
