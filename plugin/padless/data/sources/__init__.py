"""From addresses to files, and from files to rows."""
