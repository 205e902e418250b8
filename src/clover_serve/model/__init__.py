"""The networks, and the state that each sequence keeps in them."""
