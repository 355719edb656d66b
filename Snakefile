# vqaflow: from questions and images to the tables of a VQA study.

from snakemake.utils import min_version

from vqaflow.workflow import create_snakemake_bridge, get_validated_config_path

min_version("9.27")

if not workflow.overwrite_configfiles:

    configfile: get_validated_config_path("config.yaml")


bridge = create_snakemake_bridge(workflow)


report: "workflow/report/workflow.rst"


include: "rules/base.smk"
include: "rules/downloads.smk"
include: "rules/data.smk"
include: "rules/features.smk"
include: "rules/training.smk"


# A cluster job parses this file again. It has no plan, and runs no hook.
if workflow.is_main_process:
    from vqaflow.scheduler.hooks import WorkflowHooks

    workflow_hooks = WorkflowHooks(bridge)

    include: "rules/products.smk"
    include: "rules/targets.smk"


rule all:
    """Build every table, figure and submission of the study, and its report page."""
    default_target: True
    input:
        report(bridge.study_page_files, category="Study", caption="workflow/report/study.rst"),
        report(bridge.list_products_by_suffix(".md"), category="Tables", caption="workflow/report/table.rst"),
        report(bridge.list_products_by_suffix(".png"), category="Figures", caption="workflow/report/figure.rst"),
        bridge.product_files,
        bridge.list_repair_targets,


onstart:
    workflow_hooks.handle_start()


onsuccess:
    workflow_hooks.handle_success()


onerror:
    workflow_hooks.handle_error()
