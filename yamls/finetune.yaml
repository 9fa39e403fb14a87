# The demo: teach a small model to summarise Python functions. `python demo/make_data.py` writes the data.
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
    path: runs/data/train.jsonl
    prompt_template: "Here is a Python function.\n\n{code}\n\nWhat it does:"
    response_template: " {summary}"
    max_seq_len: ${max_seq_len}
    shuffle: true
eval_loader:
  name: padless_finetuning
  dataset:
    path: runs/data/val.jsonl
    prompt_template: ${train_loader.dataset.prompt_template}
    response_template: ${train_loader.dataset.response_template}
    max_seq_len: ${max_seq_len}

callbacks:
  padless_monitor: {}
  padless_generation_eval:
    dataset: {path: runs/data/val.jsonl, reference_field: summary}
    metrics: [token_f1]
    max_new_tokens: 20
    output_dir: runs/demo/predictions

optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0ba, alpha_f: 0.1}
max_duration: 10ba
global_train_batch_size: 16
device_train_microbatch_size: 8
eval_first: true

progress_bar: true
log_to_console: false
log_config: false
python_log_level: warning
