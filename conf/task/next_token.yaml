# Cross-entropy of a language model. Batches are (inputs, targets), with -100 as padding.
_target_: onward.recipes.next_token.NextToken
sample_tokens: 300    # length of the sample shown at the end; 0: none
predict_tokens: null  # the most that is generated for a prediction or a score; null: 64, or 256 after chats
scores: []            # of the generated replies to held-out records: exact_match, or functions of (completion, record) by dotted name
samples: 1            # completions that `onward predict` draws for each prompt
temperature: null     # of `onward predict`; null: 0, which is greedy, or 1 for several samples
chunk: null           # positions whose logits exist at once; 0: all; null: few for data=chat and corpus, else all
