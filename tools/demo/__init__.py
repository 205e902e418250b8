"""Makes the toy model behind `--model demo`. `tools/train_demo.py` puts the parts together."""
