# A pretrained Hugging Face model, with a head for the data's classes. Needs the hf extra.
_target_: onward.recipes.huggingface.text_classifier
name: distilbert/distilbert-base-uncased   # a name on the Hub, or a folder; or a config.json, for random weights
