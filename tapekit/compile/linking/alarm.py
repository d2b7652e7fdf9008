"""How a machine hands a sweep over to the interpreter."""


class Alarm(Exception):
    """A guard or a range check failed, or a Hessian met a tie. The interpreter knows what to do."""
