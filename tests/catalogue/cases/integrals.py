import scipy.special
from hypothesis import strategies as st

from samediff.ops.math.integrals import IncompleteBeta, IncompleteGamma, Zeta, ndtri
from tests.catalogue.kit import between, broadcasting, case, floats, one_of

case("ndtri", scipy.special.ndtri, floats(0.1, 0.9), lambda sd, x: ndtri(x))
case(
    "incomplete_gamma",
    lambda a, x, upper: (scipy.special.gammaincc if upper else scipy.special.gammainc)(a, x),
    st.builds(
        lambda pair, upper: (*pair, upper),
        broadcasting(between(0.5, 4), between(0.5, 4)),
        st.booleans(),
    ),
    lambda sd, a, x, upper: IncompleteGamma.of(a, x, upper=upper),
    order=1,  # JAX cannot differentiate the slope along a
)
case(
    "incomplete_beta",
    scipy.special.betainc,
    st.tuples(one_of(0.5, 1.0, 3.0), one_of(2.5, 1.0), floats(0.2, 0.8)),
    lambda sd, a, b, x: IncompleteBeta.of(a, b, x),
)
case(
    "zeta",
    scipy.special.zeta,
    st.tuples(one_of(2.0, 4.0), floats(0.8, 4) | floats(-12.7, -12.3)),
    lambda sd, s, q: Zeta.of(s, q),
)
