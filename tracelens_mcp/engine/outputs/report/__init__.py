"""analysis.md, in the format that TraceLens's consumers parse: see docs/report.md."""
