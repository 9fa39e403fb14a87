"""Running a language model on a flat row. Needs torch, transformers and numpy alone."""
