# @package hooks.samples
# Text from a language model as it trains.
_target_: onward.hooks.samples.Samples
every: 25%         # a span
prompt: ""
tokens: 200
temperature: 0.8   # 0: always the likeliest token
top_k: null
