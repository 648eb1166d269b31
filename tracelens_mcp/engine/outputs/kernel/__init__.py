"""One kernel's results as Markdown, and its report."""
