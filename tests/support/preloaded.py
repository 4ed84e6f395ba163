"""What a command on a Hugging Face model imports, which takes longer than a tiny one runs. For a fork server."""

import gc
import importlib

for name in (
    *("torch._dynamo", "torch.distributed.fsdp", "peft", "support.commands", "support.simulated"),
    *("transformers.models.llama.modeling_llama", "transformers.tokenization_utils_tokenizers"),
    *("onward.cli.training", "onward.cli.results", "onward.train.trainer", "onward.results.export"),
    *("onward.recipes.next_token", "onward.recipes.lm.chat", "onward.recipes.lm.corpus"),
):
    importlib.import_module(name)
gc.freeze()  # or each collection in a fork would copy all these pages
