"""The stages that turn a dataset's questions into splits, vocabularies and encoded examples."""
