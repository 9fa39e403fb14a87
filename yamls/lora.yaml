# LoRA on a model that Foundry's transformers cannot load. It runs on plain Composer, with `padless-core[composer,lora]`:
#   python demo/make_data.py && composer -m padless train yamls/lora.yaml
variables:
  model: HuggingFaceTB/SmolLM3-3B

seed: 17
max_seq_len: 512
precision: amp_bf16 # fp32 on a CPU

tokenizer:
  name: ${variables.model}
model:
  name: padless_causal_lm
  pretrained_model_name_or_path: ${variables.model}
  peft_config: {peft_type: LORA, task_type: CAUSAL_LM, r: 16, lora_alpha: 32, target_modules: all-linear}

train_loader:
  name: padless_finetuning
  dataset:
    path: runs/data/train.jsonl
    prompt_template: "Here is a Python function.\n\n{code}\n\nWhat it does:"
    response_template: " {summary}"
    max_seq_len: ${max_seq_len}
    shuffle: true

callbacks:
  padless_monitor: {}
  padless_generation_eval:
    dataset: {path: runs/data/val.jsonl, reference_field: summary}
    metrics: [token_f1, loss]
    max_new_tokens: 20
    output_dir: runs/lora/predictions
  hf_checkpointer: {save_folder: runs/lora, save_interval: 1ep}

algorithms:
  gradient_clipping: {clipping_type: norm, clipping_threshold: 1.0}
optimizer: {name: decoupled_adamw, lr: 2.0e-4, weight_decay: 0.0}
scheduler: {name: cosine_with_warmup, t_warmup: 2ba}
max_duration: 1ep
global_train_batch_size: 16
device_train_microbatch_size: 4
log_config: false
python_log_level: warning
