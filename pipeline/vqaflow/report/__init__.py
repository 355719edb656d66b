"""The products of a study: its tables, figures, scores.csv and report.html."""
