# A small GPT that trains in about a minute on a CPU.
_target_: onward.recipes.gpt.GPT
layers: 2
heads: 4
width: 64
dropout: 0.0
bias: false
tied: true          # the head shares the token embedding
rotary: true        # false: learned positions
qk_norm: false
activation: gelu    # or squared_relu
bigrams: 0          # rows of a hashed embedding of each token with the one before; 0: none
init_std: 0.02
vocab_size: null    # null: the data's
context: null       # null: the data's
