# @package hooks.gate
_target_: gated.Gate
tag: ${seed}
steps: []
failing: null  # the seed and rank that raise
