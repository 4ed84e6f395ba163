"""What a launch asks of the trackers."""

from onward.tracking.destinations import announce, check_config

__all__ = ["announce", "check_config"]
