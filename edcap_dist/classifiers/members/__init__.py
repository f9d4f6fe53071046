"""The networks that a classifier is made of, and the one trainer that fits them."""
