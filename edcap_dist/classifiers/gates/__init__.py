"""One-class models: Guard's gates and EnAE's members, and the loop that fits, chooses and calibrates them."""
