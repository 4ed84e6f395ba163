# Cross-entropy of a language model. Batches are (inputs, targets), with -100 as padding.
_target_: onward.recipes.next_token.NextToken
sample_tokens: 300    # length of the sample shown at the end; 0: none
predict_tokens: null  # the most that `onward predict` generates for a sample; null: 64, or 256 after chats
chunk: null           # positions whose logits exist at once; 0: all; null: few for data=chat and corpus, else all
