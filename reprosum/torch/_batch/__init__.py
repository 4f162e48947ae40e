"""global_batch: each parameter's gradient as one exact sum over samples, parts and ranks."""
