"""The work behind each command, from the same options whether flags or a job file gave them."""
