"""Users' files: tables, images, recipes and models."""
