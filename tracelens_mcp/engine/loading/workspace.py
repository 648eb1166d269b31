"""What one server or script has open."""

from tracelens_mcp.engine.access import Access


class Workspace:
    """Safe to share between threads, and cheap to make: nothing heavy is imported until a trace is opened."""

    def __init__(self, access: Access | None = None, scheduler: str | None = None) -> None:
        self.access = access or Access()
        self.scheduler = scheduler

    def close(self) -> None:
        """Stop the parser processes."""
