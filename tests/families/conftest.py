from tests.support.checkpoints import jobs, machine

__all__ = ["jobs", "machine"]
