"""Makes the toy model behind `--model demo`. `tools/train_demo.py` puts the parts together."""

from pathlib import Path

DEMO = Path(__file__).parents[2] / "src" / "clover_serve" / "demo"
