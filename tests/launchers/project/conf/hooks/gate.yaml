# @package hooks.gate
_target_: gated.Gate
tag: ${seed}
steps: []
linger: 0  # seconds that the step then still takes
failing: null  # the seed and rank that raise
