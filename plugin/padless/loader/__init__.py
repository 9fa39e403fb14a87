"""The steps of one rank, their position and their saved state."""
