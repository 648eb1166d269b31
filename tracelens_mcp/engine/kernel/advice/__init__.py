"""From the evidence in a capture to ranked changes in the code."""
