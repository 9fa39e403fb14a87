# DPO on pairs of a right and a wrong solution. docs/guides/preferences.md says how to make them from GSM8K's:
#   composer -m llmfoundry.cli.cli train yamls/dpo.yaml
variables:
  model: HuggingFaceTB/SmolLM2-135M

seed: 17
max_seq_len: 512
precision: fp32 # amp_bf16 on a GPU

tokenizer:
  name: ${variables.model}
model:
  name: padless_dpo
  pretrained_model_name_or_path: ${variables.model}
  loss_type: dpo
  beta: 0.1

train_loader:
  name: padless_preference
  dataset:
    path: runs/data/pairs_train.jsonl
    prompt_template: "Question: {question}\nAnswer:"
    chosen_template: " {right}"
    rejected_template: " {wrong}"
    max_seq_len: ${max_seq_len}
    shuffle: true
eval_loader:
  name: padless_preference
  dataset:
    path: runs/data/pairs_val.jsonl
    prompt_template: ${train_loader.dataset.prompt_template}
    chosen_template: ${train_loader.dataset.chosen_template}
    rejected_template: ${train_loader.dataset.rejected_template}
    max_seq_len: ${max_seq_len}

callbacks:
  padless_monitor: {}
  hf_checkpointer: {save_folder: runs/dpo, save_interval: 1ep}

algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer: {name: decoupled_adamw, lr: 1.0e-5, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba}
max_duration: 1ep
global_train_batch_size: 8
device_train_microbatch_size: 4
device_eval_batch_size: 8
log_config: false
python_log_level: warning
