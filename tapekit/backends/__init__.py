"""What runs a `Function`: the `interpreter`, and `native/`, which makes machine code of it."""
