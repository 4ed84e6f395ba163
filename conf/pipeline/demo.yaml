# A small study with nothing to download: find a rate, go on from the best run with a longer context, and use the result.
pre: train -m lr=3e-3,1e-2 duration=300 task.sample_tokens=0
tune: train -m init.path=${stage:pre} data.context=128 lr=1e-3 duration=60 task.sample_tokens=0 seed=0,1
score: eval ${stage:tune}
rows: predict ${stage:tune} ${stage:rows}/rows.jsonl task.predict_tokens=8
model: export ${stage:tune} ${stage:model}/gpt.safetensors
