# Direct preference optimization against the starting model, for data=preferences. It also takes next_token's keys.
_target_: onward.recipes.dpo.DPO
beta: 0.1             # the higher, the closer the model stays to its start
sample_tokens: 60     # length of the sample shown at the end; 0: none
predict_tokens: null  # the most that `onward predict` generates for a sample; null: 256
chunk: null           # positions whose logits exist at once; 0: all; null: few
