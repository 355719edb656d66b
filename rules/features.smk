# From images, or from published feature files, to one store of region features.


use rule job_with_resources as extract with:
    """Extract the features of one shard of the images."""
    input:
        images=bridge.select_inputs("images"),
        weights=bridge.select_inputs("files"),
        user_files=bridge.select_inputs("extractor"),
    pathvars:
        rule="extract",
    localrule: bridge.should_run_on_login_node("extract")


use rule job_with_resources as detect with:
    """Extract the features of one shard with detectron2, in its conda environment."""
    input:
        images=bridge.select_inputs("images"),
        weights=bridge.select_inputs("files"),
    pathvars:
        rule="detect",
    localrule: bridge.should_run_on_login_node("detect")
    conda:
        "../workflow/envs/detectron2.yaml"
    params:
        job=bridge.build_conda_job_command,


use rule job_with_resources as features with:
    """Build a feature store by merging shards, importing files or normalising another store."""
    input:
        shards=bridge.select_inputs("shards"),
        sources=bridge.select_inputs("sources"),
        unnormalised=bridge.select_inputs("features"),
    pathvars:
        rule="features",
    localrule: bridge.should_run_on_login_node("features")


use rule job_with_resources as embed with:
    """Compute a pooled BERT embedding of each question."""
    input:
        questions=bridge.select_inputs("questions"),
        weights=bridge.select_inputs("weights"),
    pathvars:
        rule="embed",
    localrule: bridge.should_run_on_login_node("embed")


use rule job_with_resources as hints with:
    """Compute a score for each region of each question that has a hint."""
    input:
        hints=bridge.select_inputs("hints"),
        questions=bridge.select_inputs("questions"),
        features=bridge.select_inputs("features"),
    pathvars:
        rule="hints",
    localrule: bridge.should_run_on_login_node("hints")
