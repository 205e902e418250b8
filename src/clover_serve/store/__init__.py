"""The models on this machine, and how they get here."""
