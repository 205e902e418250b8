"""A server in the background: its record, its process, its log, and its start at login."""
