"""Large volumes, a tile at a time."""
