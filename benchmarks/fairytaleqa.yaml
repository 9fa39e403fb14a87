# A short fine-tuning run with evaluation by generation. docs/evaluation.md has its command and result.
seed: 17
max_seq_len: 1024
precision: fp32

tokenizer:
  name: HuggingFaceTB/SmolLM2-135M
model:
  name: padless_causal_lm
  pretrained_model_name_or_path: ${tokenizer.name}

train_loader:
  name: padless_finetuning
  dataset:
    path: ???
    prompt_template: "{context}\n\nQuestion: {question}\nAnswer:"
    response_template: " {answer}"
    truncate_field: context
    max_seq_len: ${max_seq_len}
    shuffle: true
    group_by_prefix: true

callbacks:
  padless_generation_eval:
    dataset: {path: runs/val-slice.jsonl, reference_field: answers}
    metrics: [token_f1, exact_match, rouge_l]
    max_new_tokens: 20
    batch_size: 4
    stop: "\n"
    eval_first: true
    output_dir: runs/fairytaleqa

optimizer: {name: decoupled_adamw, lr: 1.0e-4, weight_decay: 0.0}
scheduler: {name: linear_decay_with_warmup, t_warmup: 0ba}
max_duration: 8ba
global_train_batch_size: 8
device_train_microbatch_size: 8
log_to_console: false
log_config: false
python_log_level: warning
