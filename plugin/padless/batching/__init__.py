"""From an order to tensors: the schedule of steps, the ranks of their examples, microbatches and trees."""
