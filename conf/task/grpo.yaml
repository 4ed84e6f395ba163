# Group relative policy optimization, for data=questions. It also takes next_token's keys.
_target_: onward.recipes.grpo.GRPO
reward: ???           # a function of (completion, record) by its dotted name, or exact_match, or a list of them
weights: null         # one for each function; null: all 1
group: 8              # completions of each prompt
tokens: 256           # the most in a completion
temperature: 1.0      # of the sampling, in training and evaluation
beta: 0.0             # the weight of the KL divergence from the starting model
show_every: 10%       # how often a group's completions are logged: a span, or null
sample_tokens: 60     # length of the sample shown at the end; 0: none
predict_tokens: null  # the most that `onward predict` generates for a sample; null: task.tokens
chunk: null           # positions whose logits exist at once; 0: all; null: few
