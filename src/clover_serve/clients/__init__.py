"""Programs that use the server from outside: the terminal chat, and the launchers of coding agents."""
