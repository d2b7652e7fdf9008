"""The methods through which tapes and functionals show themselves."""


class TapeViews:
    """Mixed into `Tape`."""


class FunctionalViews:
    """Mixed into `ReducedFunctional`."""
