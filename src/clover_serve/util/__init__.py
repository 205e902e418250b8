"""What every package may use: errors, folders, the machine, and files."""
