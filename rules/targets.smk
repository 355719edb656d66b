# The bridge redirects the target `train` to `train_all`, and likewise for every other stage.
for stage in bridge.stage_rule_names:

    rule:
        """Compute all results of one stage."""
        name:
            f"{stage}_all"
        input:
            bridge.select_rule_results(stage),
        localrule: True


rule up_to_date:
    """Replace a target file that is up to date, and for which no rule has a job."""
    input:
        bridge.up_to_date_targets,
    localrule: True


rule until:
    """Replace `--until STAGE` with a target that requests every pending result of that stage."""
    input:
        bridge.list_until_inputs,
    localrule: True
