"""Commands other than the tools. A module here exposes a click `command`, and is imported only when it is named."""
