from tests.planning.conftest import phalanx

__all__ = ["phalanx"]
