"""`padless.patch`, for the models and trainers of transformers and TRL."""
