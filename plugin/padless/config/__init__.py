"""The keys that users write, checked before anything is read."""
