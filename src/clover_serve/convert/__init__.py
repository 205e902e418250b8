"""Writes quantized MLX packs. For a 16-bit checkpoint, `source` reads, `plan` decides and `job` runs it."""
