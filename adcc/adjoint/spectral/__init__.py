"""Completes the derivatives of `svd` and `sym_eig`, so that they hold where singular values or eigenvalues tie.

When the matrix moves, the vectors i and j turn in their plane by `shear / gap`, where `gap` is the difference of
their values. At a tie that is infinite, and near one it drowns in rounding, although a product such as
x = U f(S) V^T is smooth. So the decomposition's own rule leaves the turn out, and yields the shear as one more
result. This pass follows the vectors to the first values that no longer depend on the choice of them, and adds

    shear * (dx/dturn) / gap      or, where the gap is too small to divide by, its limit      shear * d2x/dturn dgap

to the tangent of each. For U f(S) V^T, these are the divided differences of Daleckii and Krein. A value that does
depend on the choice, a loose end, gets the same term away from ties; at one, a derivative that needs it is an error.
Both modes run the pass first; running it again on an adjoint gives second order.
"""
