"""From a chat in any schema to its text in a model's own template, with the replies marked."""
