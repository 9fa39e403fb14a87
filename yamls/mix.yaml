# Mix two sources by their share of tokens, and anneal toward one.
# `python demo/make_data.py --corpora` writes the data.
variables:
  model: HuggingFaceTB/SmolLM2-135M-Instruct

seed: 17
max_seq_len: 512
precision: fp32 # amp_bf16 on a GPU

tokenizer:
  name: ${variables.model}
model:
  name: padless_causal_lm
  pretrained_model_name_or_path: ${variables.model}

train_loader:
  name: padless_text
  dataset:
    sources:
      code: {path: runs/data/code.jsonl, weight: 0.7}
      prose: {path: runs/data/prose.txt, weight: 0.3}
    stages:
      - {at: 0.8dur, weights: {code: 0.2, prose: 0.8}}
    on_change: continue
    packing: true
    max_seq_len: ${max_seq_len}
    shuffle: true

callbacks:
  padless_monitor: {}

optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0ba}
max_duration: 10ba
global_train_batch_size: 4
device_train_microbatch_size: 2
run_name: mix
save_folder: runs/mix
autoresume: true
log_config: false
python_log_level: warning
