"""What the tests share: data, rigs that stand in for parts of the server, and the Metal emulator."""
