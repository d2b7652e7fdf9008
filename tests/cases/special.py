import numpy as np
from checker import between, case, positive

from tapekit.scipy import special


def together(names, *inputs, first=(), **options):
    functions = [getattr(special, name) for name in names.split()]
    name = f"special:{names.replace(' ', ',')}"
    return case(lambda *xs: [f(*first, *xs) for f in functions], *inputs, name=name, **options)


ORDERS = np.array([0, 1, 3])

CASES = [
    together("erf erfc erfi ndtr expm1", (2, 3)),
    together("erfcx dawsn log_ndtr expit log_expit exprel exp2 exp10 cosm1 j0 j1 i0 i1", (2, 3)),
    together("erfinv erfcinv ndtri logit ellipk ellipe", between(0.15, 0.8)),
    together("gamma gammaln loggamma psi entr y0 y1 k0 k1 cbrt", positive()),
    together("exp1 expi log1p", positive()),
    together("beta betaln rel_entr kl_div", positive(), positive()),
    together("xlogy xlog1py", (2, 3), positive()),
    together("huber", between(0.3, 1.0), (2, 3)),
    together("jv yv iv kv hankel1 hankel2", between(1.5, 3), first=[ORDERS + 0.5]),
    together("yn kn polygamma", between(1.5, 3), first=[ORDERS]),
    together("gammainc gammaincc", positive(), first=[np.array([0.5, 1, 3])]),
    together("eval_legendre eval_chebyt", (2, 3), first=[ORDERS]),
    case(lambda a: (special.logsumexp(a), special.logsumexp(900 + a, 1, keepdims=True)), (2, 3)),
    case(lambda a, b: special.logsumexp(a, 0, b), (2, 3), positive(), skip="complex"),
    case(lambda a: special.logsumexp(a, -1, [-9, 0, 0.1], return_sign=True), (2, 3)),
    case(lambda a: (special.softmax(a), special.softmax(a, 0), special.log_softmax(a, 1)), (2, 3)),
]
