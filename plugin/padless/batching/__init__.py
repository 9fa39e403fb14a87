"""From sequences to tensors, microbatches and token counts."""
