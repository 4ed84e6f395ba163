# @package hooks.grad_norms
# The gradient's norm for each layer.
_target_: onward.hooks.grad_norms.GradNorms
every: 10     # a span
depth: null   # join layers whose names agree in this many parts; null: each on its own
