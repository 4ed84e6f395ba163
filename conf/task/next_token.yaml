# Cross-entropy of a language model. Batches are (inputs, targets), with -100 as padding.
_target_: onward.recipes.next_token.NextToken
sample_tokens: 300  # length of the sample shown at the end; 0: none
chunk: null         # positions whose logits exist at once; 0: all; null: few for data=chat and corpus, else all
