"""From a 16-bit checkpoint to a quantized MLX pack: `source` reads, `plan` decides and `job` runs it."""
