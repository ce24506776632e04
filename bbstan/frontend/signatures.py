"""Signatures of Stan's built-in functions and distributions."""

import re
from collections.abc import Sequence

from bbstan.frontend.types import (
    INT,
    INT_ARRAY,
    MATRIX,
    REAL,
    ROW_VECTOR,
    UNKNOWN,
    VECTOR,
    Type,
    infer_transpose_type,
)


def split_names(text: str) -> frozenset[str]:
    return frozenset(text.split())


ELEMENTWISE_FUNCTIONS = split_names("""
    abs fabs acos acosh asin asinh atan atanh atan2 cbrt ceil cos cosh digamma trigamma erf erfc exp exp2
    expm1 floor inv inv_cloglog inv_erfc inv_logit inv_Phi inv_sqrt inv_square lambert_w0 lambert_wm1 lgamma
    log log10 log1m log1m_exp log1m_inv_logit log1p log1p_exp log2 log_inv_logit logit Phi Phi_approx round
    sin sinh sqrt square tan tanh tgamma trunc std_normal_qf std_normal_log_qf pow fmin fmax fmod fdim fma
    hypot lbeta beta lchoose choose lmultiply multiply_log log_diff_exp log_inv_logit_diff binary_log_loss
    gamma_p gamma_q owens_t ldexp lmgamma falling_factorial rising_factorial log_falling_factorial
    log_rising_factorial bessel_first_kind bessel_second_kind modified_bessel_first_kind
    modified_bessel_second_kind log_modified_bessel_first_kind to_int add subtract elt_multiply elt_divide
    minus plus divide
""")
SIZE_FUNCTIONS = split_names("size num_elements rows cols dims")
_INTEGER_FUNCTIONS = split_names("to_int choose int_step is_inf is_nan rank")
_INTEGER_PRESERVING_FUNCTIONS = split_names("abs sum prod min max add subtract minus plus")

_FUNCTIONS_BY_RETURN_TYPE = {
    REAL: """sum prod min max mean sd variance log_sum_exp log_mix dot_product dot_self norm1 norm2 distance
        squared_distance determinant log_determinant log_determinant_spd trace trace_quad_form
        trace_gen_quad_form integrate_1d hmm_marginal reduce_sum reduce_sum_static""",
    VECTOR: """to_vector rep_vector col sub_col diagonal softmax log_softmax rows_dot_product rows_dot_self
        linspaced_vector ones_vector zeros_vector one_hot_vector uniform_simplex eigenvalues_sym
        singular_values csr_matrix_times_vector csr_extract_w map_rect algebra_solver algebra_solver_newton
        solve_newton solve_powell solve_newton_tol solve_powell_tol""",
    ROW_VECTOR: """to_row_vector rep_row_vector row sub_row columns_dot_product columns_dot_self
        linspaced_row_vector ones_row_vector zeros_row_vector one_hot_row_vector""",
    MATRIX: """to_matrix rep_matrix block diag_matrix identity_matrix add_diag diag_pre_multiply
        diag_post_multiply quad_form_diag crossprod tcrossprod multiply_lower_tri_self_transpose inverse
        inverse_spd chol2inv generalized_inverse cholesky_decompose matrix_exp matrix_exp_multiply
        scale_matrix_exp_multiply matrix_power eigenvectors_sym qr_Q qr_R qr_thin_Q qr_thin_R svd_U svd_V
        symmetrize_from_lower_tri csr_to_dense_matrix gp_exp_quad_cov gp_dot_prod_cov gp_exponential_cov
        gp_matern32_cov gp_matern52_cov gp_periodic_cov""",
    Type("real", 1): "linspaced_array ones_array zeros_array one_hot_array",
    Type("int", 1): """linspaced_int_array ones_int_array zeros_int_array one_hot_int_array sort_indices_asc
        sort_indices_desc csr_extract_u csr_extract_v""",
    Type("real", 2): "integrate_ode integrate_ode_rk45 integrate_ode_bdf integrate_ode_adams",
}
_RETURN_TYPES = {
    name: result for result, text in _FUNCTIONS_BY_RETURN_TYPE.items() for name in split_names(text)
}
_TYPE_PRESERVING_FUNCTIONS = split_names(
    "head tail segment reverse sort_asc sort_desc cumulative_sum append_array"
)


def infer_builtin_type(name: str, types: Sequence[Type]) -> Type:
    """Return the type that a built-in function returns, or UNKNOWN for the rarest."""
    if name in SIZE_FUNCTIONS:
        return INT_ARRAY if name == "dims" else INT
    if name == "transpose" and types:
        return infer_transpose_type(types[0])
    all_integer = all(argument.base == "int" for argument in types)
    returns_integer = name in _INTEGER_FUNCTIONS or (name in _INTEGER_PRESERVING_FUNCTIONS and all_integer)
    if is_elementwise(name, types):
        widest = max(types, key=lambda argument: (argument.base == "unknown", argument.rank), default=REAL)
        if widest.base in ("int", "real"):
            return Type("int" if returns_integer else "real", widest.array_rank)
        return widest
    if returns_integer:
        return INT
    if name in _RETURN_TYPES:
        return _RETURN_TYPES[name]
    if not types:
        return REAL
    first, last = types[0], types[-1]
    if name in _TYPE_PRESERVING_FUNCTIONS:
        return first
    if name.startswith(("ode_", "dae")):
        return Type("vector", 1)
    if name.startswith("mdivide_"):
        return last if "left" in name else first
    if name == "rep_array":
        return first.add_array_dimensions(len(types) - 1)
    if name == "to_array_1d":
        return Type("int" if all_integer else "real", 1)
    if name in ("append_row", "append_col"):
        vector_type = VECTOR if name == "append_row" else ROW_VECTOR
        return (
            vector_type
            if all(argument.is_scalar or argument == vector_type for argument in types)
            else MATRIX
        )
    if name in ("quad_form", "quad_form_sym"):
        return REAL if last == VECTOR else last
    return REAL if all(argument.is_scalar for argument in types) else UNKNOWN


def is_first_size_function(name: str, argument: Type) -> bool:
    """Return True if a function such as `size` gives the length of the first axis of this type."""
    if name in ("size", "num_elements") and argument.rank == 1:
        return True
    if argument.array_rank:
        return name == "size"
    return name == ("cols" if argument == ROW_VECTOR else "rows")


def is_elementwise(name: str, types: Sequence[Type]) -> bool:
    return name in ELEMENTWISE_FUNCTIONS or (name == "log_sum_exp" and len(types) == 2)


DISCRETE_FAMILIES = split_names("""
    bernoulli bernoulli_logit bernoulli_logit_glm binomial binomial_logit binomial_logit_glm beta_binomial
    beta_neg_binomial hypergeometric categorical categorical_logit categorical_logit_glm discrete_range
    ordered_logistic ordered_logistic_glm ordered_probit neg_binomial neg_binomial_2 neg_binomial_2_log
    neg_binomial_2_log_glm poisson poisson_log poisson_log_glm multinomial multinomial_logit
    dirichlet_multinomial yule_simon
""")
UNIVARIATE_FAMILIES = DISCRETE_FAMILIES | split_names("""
    normal std_normal exp_mod_normal skew_normal student_t cauchy double_exponential logistic gumbel
    skew_double_exponential lognormal chi_square inv_chi_square scaled_inv_chi_square exponential gamma
    inv_gamma weibull frechet rayleigh loglogistic pareto pareto_type_2 wiener beta beta_proportion von_mises
    uniform
""")
VARIABLE_SUPPORT_FAMILIES = split_names("uniform pareto pareto_type_2")

# The rank of each argument for one observation. An argument of higher rank is vectorised over observations.
# A multinomial is treated as a sum over its cells.
_FAMILIES_BY_RANKS = {
    (0, 1): "categorical categorical_logit multinomial multinomial_logit",
    (0, 0, 1): "ordered_logistic ordered_probit",
    (1, 1): "dirichlet dirichlet_multinomial",
    (1, 1, 2): "multi_normal multi_normal_cholesky multi_normal_prec",
    (1, 0, 1, 2): "multi_student_t multi_student_t_cholesky",
    (0, 1, 0, 1): "bernoulli_logit_glm poisson_log_glm",
    (0, 1, 0, 1, 0): "normal_id_glm neg_binomial_2_log_glm",
    (0, 0, 1, 0, 1): "binomial_logit_glm",
    (0, 1, 1, 1): "ordered_logistic_glm",
    (0, 1, 1, 2): "categorical_logit_glm",
}
_ARGUMENT_RANKS = {name: ranks for ranks, text in _FAMILIES_BY_RANKS.items() for name in split_names(text)}


def get_argument_ranks(family: str, argument_count: int) -> tuple[int, ...] | None:
    """Return each argument's rank for one observation, or None if the family is never vectorised."""
    ranks = _ARGUMENT_RANKS.get(family, (0,) * argument_count if family in UNIVARIATE_FAMILIES else ())
    return ranks if len(ranks) == argument_count else None


def find_vectorized_arguments(family: str, types: Sequence[Type]) -> list[bool]:
    """Return, for each argument of a built-in distribution, whether it has an element for each observation."""
    ranks = get_argument_ranks(family, len(types)) or [argument.rank for argument in types]
    return [argument.rank > rank for argument, rank in zip(types, ranks, strict=True)]


CONVERSION_FUNCTIONS = ("to_vector", "to_row_vector", "to_array_1d", "to_matrix", "to_int")
DENSITY_SUFFIXES = ("_lpdf", "_lpmf", "_lupdf", "_lupmf")
REDUCE_SUM_FUNCTIONS = ("reduce_sum", "reduce_sum_static")
MESSAGE_FUNCTIONS = ("print", "reject", "fatal_error")
_DISTRIBUTION_FUNCTION = re.compile(r"(.+)_(lu?p[dm]f|lcc?df|cdf)")


def split_distribution_name(name: str) -> tuple[str, str]:
    """Split `normal_lpdf` into the family `normal` and the suffix `lpdf`. Other functions give empty strings."""
    match = _DISTRIBUTION_FUNCTION.fullmatch(name)
    return (match[1], match[2]) if match else ("", "")


def normalize_density_name(name: str) -> str:
    """Replace `_lupdf` by `_lpdf` and `_lupmf` by `_lpmf`, which is the name that a program defines."""
    return name.replace("_lupdf", "_lpdf").replace("_lupmf", "_lpmf")
