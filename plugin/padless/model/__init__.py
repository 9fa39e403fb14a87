"""Running a language model on a flat row. All but `composer` needs torch and transformers alone."""
