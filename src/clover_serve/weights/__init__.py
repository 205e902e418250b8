"""From files on disk, in any published layout, to the networks; and the store that fetches those files."""
