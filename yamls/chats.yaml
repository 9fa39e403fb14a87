# Fine-tune on chats, with a part kept aside. `python demo/make_data.py --corpora` writes the data.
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
  name: padless_finetuning
  dataset:
    path: runs/data/chats.jsonl
    target_responses: each
    holdout: 0.02
    max_seq_len: ${max_seq_len}
    shuffle: true
eval_loader:
  name: padless_finetuning
  dataset: ${train_loader.dataset}

callbacks:
  padless_monitor: {keep_losses: true}

optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 0ba}
max_duration: 10ba
global_train_batch_size: 4
device_train_microbatch_size: 2
save_folder: runs/chats
save_interval: 5ba
log_config: false
python_log_level: warning
