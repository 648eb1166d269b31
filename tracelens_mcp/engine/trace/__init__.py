"""The tables, and the links and call tree built over them."""
