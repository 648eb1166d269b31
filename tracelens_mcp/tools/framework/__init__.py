"""What all tools share: how one is defined, its common arguments and how a call is answered."""
