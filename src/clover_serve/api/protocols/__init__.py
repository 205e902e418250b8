"""The protocols, a folder for each, and what they share. Each translates to and from the front end's terms."""
