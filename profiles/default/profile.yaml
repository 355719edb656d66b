# Snakemake loads this profile on every invocation, and it overrides any other profile. Do not set resources here:
# a key in this file replaces the entire key of the same name in the other profile, including a site's account.
keep-going: true
rerun-incomplete: true
