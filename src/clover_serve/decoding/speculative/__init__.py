"""Sources of drafts. Under the exact rule they change how fast a reply comes, never what it says."""
