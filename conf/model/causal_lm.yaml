# A pretrained Hugging Face language model. Needs the hf extra.
_target_: onward.recipes.huggingface.causal_lm
name: distilbert/distilgpt2   # a name on the Hub, a folder or a run; or a config.json, for random weights
pretrained: true              # false: random weights, from the config alone
dtype: float32                # of the weights that LoRA freezes: also bfloat16, float16, or auto for the saved type
attention: null               # sdpa, eager, flex_attention or flash_attention_2; null: the library's choice
use_kernels: false            # true: download kernels from the Hub for some layers, and run their code
lora_rank: 0                  # 0: train every weight; more: freeze them and train LoRA adapters
lora_alpha: null              # null: twice the rank
lora_dropout: 0.0
lora_targets: all-linear      # or a list of layer names
