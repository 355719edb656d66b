"""`vqaflow check`: one short job that tests a study's requirements. Its rule is in `workflow/check.smk`."""
