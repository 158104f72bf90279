"""The vocabulary sweep. A `Route` handles one tile; the drivers in `forward` and `backward` do the rest."""
