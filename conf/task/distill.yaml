# Learn a frozen teacher's distribution over each next token. It also takes next_token's keys.
_target_: onward.recipes.distill.Distill
teacher: ???          # a name on the Hub, a folder or a run, with the model's vocabulary
softening: 1.0        # the temperature of both distributions
sample_tokens: 300    # length of the sample shown at the end; 0: none
predict_tokens: null  # the most that `onward predict` generates for a sample; null: 64, or 256 after chats
chunk: null           # positions whose logits exist at once; 0: all; null: few
