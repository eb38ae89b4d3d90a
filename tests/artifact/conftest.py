from tests.support.checkpoints import machine

__all__ = ["machine"]
