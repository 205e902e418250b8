"""From logits to tokens: the sampling parameters, Clover's controls, constraints and the sampler."""
