"""The tables of a study, as Markdown, CSV and LaTeX."""
