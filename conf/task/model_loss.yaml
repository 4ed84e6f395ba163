# The model's own .loss, as Hugging Face's have, weighted by the labels that count. Batches are dicts of its arguments.
_target_: onward.recipes.model_loss.ModelLoss
