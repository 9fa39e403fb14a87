# Go on pre-training a model of 8 billion weights on 4 nodes of 8 GPUs. docs/guides/cluster.md explains each choice.
variables:
  model: Qwen/Qwen3-8B-Base
  data: s3://bucket/corpus # A folder of MDS shards for each stream.
  saved: s3://bucket/runs
  scratch: /tmp/padless # On each node's own disk.

run_name: cluster
seed: 17
max_seq_len: 8192
precision: amp_bf16

tokenizer:
  name: ${variables.model}
model:
  name: padless_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  init_device: mixed # One rank loads the weights, and the others get their shards from it.

fsdp_config:
  activation_checkpointing: true
  activation_checkpointing_reentrant: false
  state_dict_type: sharded

train_loader:
  name: padless_text
  num_workers: 2
  dataset:
    streams:
      web: {remote: "${variables.data}/web", proportion: 0.8}
      code: {remote: "${variables.data}/code", proportion: 0.2}
      textbooks: {remote: "${variables.data}/textbooks", proportion: 0} # It waits for the last stage.
    stages:
      - {at: 0.9dur, weights: {web: 0.3, code: 0.2, textbooks: 0.5}}
    on_change: continue
    num_canonical_nodes: 4 # Keep this when you resume on another number of nodes.
    cache_dir: ${variables.scratch}
    cache_limit: 500gb
    shuffle: true
    max_seq_len: ${max_seq_len}

optimizer: {name: decoupled_adamw, lr: 3.0e-5, betas: [0.9, 0.95], weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0.02dur, alpha_f: 0.1}
algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
max_duration: 10000ba
global_train_batch_size: 512
device_train_microbatch_size: 2 # Up to 2 x max_seq_len tokens at a time.

callbacks:
  padless_monitor: {}
  speed_monitor: {}
  lr_monitor: {}

save_folder: ${variables.saved}/{run_name}
save_interval: 500ba
save_num_checkpoints_to_keep: 1 # On the nodes' disks. Uploaded ones are all kept.
autoresume: true
log_config: false
python_log_level: warning
