# Downloads and copies. They run on the login node, so that no compute node needs network access.


use rule base_job as download with:
    """Download a public file that is missing from data_dir."""
    pathvars:
        rule="download",
    localrule: bridge.should_run_on_login_node("download")


use rule base_job as photos with:
    """Collect the images that a table embeds, or those of a subset. Download any that are missing from data_dir."""
    input:
        questions=bridge.select_inputs("questions"),
        images=bridge.select_inputs("images"),
    pathvars:
        rule="photos",
    localrule: bridge.should_run_on_login_node("photos")


use rule base_job as weights with:
    """Download pretrained weights from the Hugging Face hub, at the revision that was pinned on first use."""
    pathvars:
        rule="weights",
    localrule: bridge.should_run_on_login_node("weights")


use rule base_job as zoo with:
    """Download weights from detectron2's model zoo, in detectron2's conda environment."""
    pathvars:
        rule="zoo",
    localrule: bridge.should_run_on_login_node("zoo")
    conda:
        "../workflow/envs/detectron2.yaml"
    params:
        job=bridge.build_conda_job_command,


use rule base_job as freeze with:
    """Copy a data file that user code reads, so that later edits do not affect a job."""
    pathvars:
        rule="freeze",
    localrule: bridge.should_run_on_login_node("freeze")
