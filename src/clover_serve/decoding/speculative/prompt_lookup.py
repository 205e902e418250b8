"""Names that their last users have yet to give up."""

COPY_ROWS = 16
find_copy = None
