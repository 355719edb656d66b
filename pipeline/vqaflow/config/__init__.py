"""The typed settings of a study, and the lookup of the components that it names."""
