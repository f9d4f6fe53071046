"""Joins the parts for one call: the user's rows and models in, reports out."""
