from tests.support.checkpoints import copy_of, hub, jobs, machine

__all__ = ["copy_of", "hub", "jobs", "machine"]
