# A pretrained Hugging Face language model. Needs the hf extra.
_target_: onward.recipes.huggingface.causal_lm
name: distilbert/distilgpt2   # a name on the Hub, or a folder
lora_rank: 0                  # 0: train every weight; more: freeze them and train LoRA adapters
lora_alpha: null              # null: twice the rank
lora_dropout: 0.0
lora_targets: all-linear      # or a list of layer names
