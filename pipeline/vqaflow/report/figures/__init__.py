"""The figures of a study, as PNG and PDF."""
