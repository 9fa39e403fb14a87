"""Running a padded call of a transformers model as a tree, for code that knows nothing of padless."""
