# The directives that the job rules inherit with `use rule`. Each job rule adds its description and named inputs,
# sets the <rule> path variable to its own name, and states `localrule`, which Snakemake does not inherit.
# These two templates have wildcards, so they cannot be targets, and no rule requests their output.


rule base_job:
    """Template, not a target: run one job of the plan, and write its done marker."""
    output:
        bridge.marker_pattern,
    log:
        bridge.log_pattern,
    pathvars:
        rule="base_job",
    params:
        job=bridge.build_job_command,
    shell:
        "{params.job:q}"


use rule base_job as job_with_resources with:
    """Template, not a target: a job that requests the threads, memory and time that the planner estimates."""
    pathvars:
        rule="job_with_resources",
    threads: bridge.get_thread_count
    resources:
        mem_mb=bridge.get_memory_mb,
        runtime=bridge.get_runtime_minutes,
