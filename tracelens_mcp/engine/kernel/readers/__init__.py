"""One module per kind of file in a kernel capture. Format quirks end here."""
