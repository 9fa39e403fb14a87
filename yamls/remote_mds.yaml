# Stream MDS shards through a cache that is smaller than the corpus.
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
    remote: runs/data/mds # or s3://bucket/prefix, or any other address that Streaming reads
    local: runs/shards
    cache_limit: 100kb
    shuffle_block_size: 100 # A block's shards should fit in the cache.
    max_seq_len: ${max_seq_len}
    shuffle: true

callbacks:
  padless_monitor: {}

optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0ba}
max_duration: 10ba
global_train_batch_size: 4
device_train_microbatch_size: 2
log_config: false
python_log_level: warning
