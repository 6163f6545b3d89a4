"""An environment for Harbor: `harbor run --env aenv.harbor:AenvEnvironment`."""

from .environment import AenvEnvironment

__all__ = ["AenvEnvironment"]
