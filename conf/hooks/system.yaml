# @package hooks.system
# CPU, memory and GPU use.
_target_: onward.hooks.system.System
every: 10   # a span
