# The files with fixed names in the study directory. Each rule matches only the names that are out of date.


rule tabulate:
    """Write one table as Markdown, CSV and LaTeX."""
    input:
        runs=bridge.select_product_inputs("tabulate", "runs"),
        layout=bridge.select_product_inputs("tabulate", "layout"),
    output:
        multiext(str(bridge.study_directory / "tables" / "{name}"), ".md", ".csv", ".tex"),
    log:
        bridge.get_product_log_pattern("tabulate"),
    wildcard_constraints:
        name=bridge.build_outdated_product_regex("tabulate"),
    localrule: bridge.should_run_on_login_node("tabulate")
    params:
        job=bridge.create_product_command_function("tabulate"),
    shell:
        "{params.job:q}"


rule draw:
    """Draw one figure as PNG and PDF."""
    input:
        runs=bridge.select_product_inputs("draw", "runs"),
        layout=bridge.select_product_inputs("draw", "layout"),
    output:
        multiext(str(bridge.study_directory / "figures" / "{name}"), ".png", ".pdf"),
    log:
        bridge.get_product_log_pattern("draw"),
    wildcard_constraints:
        name=bridge.build_outdated_product_regex("draw"),
    localrule: bridge.should_run_on_login_node("draw")
    params:
        job=bridge.create_product_command_function("draw"),
    shell:
        "{params.job:q}"


rule publish:
    """Copy a run's predictions for an unannotated split, for upload to the evaluation server."""
    input:
        submission=bridge.select_product_inputs("publish", "submission"),
    output:
        str(bridge.study_directory / "submissions" / "{name}.json"),
    log:
        bridge.get_product_log_pattern("publish"),
    wildcard_constraints:
        name=bridge.build_outdated_product_regex("publish"),
    localrule: bridge.should_run_on_login_node("publish")
    params:
        job=bridge.create_product_command_function("publish"),
    shell:
        "{params.job:q}"


rule page:
    """Write the study's report page, and one file with every run's scores."""
    input:
        runs=bridge.select_product_inputs("page", "runs", "outside", "chosen", "original_ids"),
        tables=bridge.select_product_inputs("page", "tables"),
        figures=bridge.select_product_inputs("page", "figures"),
    output:
        bridge.page_output_patterns,
    log:
        bridge.get_product_log_pattern("page"),
    wildcard_constraints:
        name=bridge.build_outdated_product_regex("page"),
    localrule: bridge.should_run_on_login_node("page")
    params:
        job=bridge.create_product_command_function("page"),
    shell:
        "{params.job:q}"


rule link:
    """Link a run under its stable name, for a user-defined rule that takes the run as input."""
    input:
        trained=bridge.list_link_inputs,
    output:
        directory(str(bridge.study_directory / "runs" / "{name}")),
    log:
        bridge.get_product_log_pattern("link"),
    wildcard_constraints:
        name=bridge.build_unlinked_run_regex(),
    localrule: True
    params:
        target=bridge.get_link_target,
    shell:
        "ln -s {params.target:q} {output:q} 2>{log:q}"
