# @package hooks.profile
# One torch.profiler window, saved as a trace and a table.
_target_: onward.hooks.profile.Profile
after: 5     # a span
updates: 3
