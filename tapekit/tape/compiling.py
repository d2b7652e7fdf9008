"""How a functional is compiled."""


class Compiling:
    """Mixed into `ReducedFunctional`."""
