"""Planning: turn a study's tables into runs, the runs into stages, and the stages into jobs."""
