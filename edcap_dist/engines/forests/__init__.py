"""Decision forests in kernels. They are painted over a whole box where possible, and traversed otherwise."""
