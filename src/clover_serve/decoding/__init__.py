"""How tokens are chosen: a short loop per mode, the drafters, the sampler and Clover's controls."""
