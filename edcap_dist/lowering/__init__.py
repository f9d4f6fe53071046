"""Users' models, turned into graphs where they can be."""
