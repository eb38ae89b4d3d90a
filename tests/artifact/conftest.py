from tests.support.checkpoints import copy_of, jobs, machine

__all__ = ["copy_of", "jobs", "machine"]
