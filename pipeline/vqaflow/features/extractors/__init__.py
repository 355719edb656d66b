"""The built-in extractors that the `features` setting selects, and their shared code."""
