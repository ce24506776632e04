"""Rewrite a simple loop over rows as arithmetic on whole vectors, which runs several times faster.

Each scalar local becomes a vector with an element for each row. A loop that does anything else is left as it is.
"""

from dataclasses import replace

from bbstan.analysis.dataflow.frames import DataFlow, Site
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Node, Stmt, Symbol
from bbstan.frontend.rewriting import build_expression, build_statement, create_type_spec, create_variable
from bbstan.frontend.signatures import split_names
from bbstan.frontend.types import INT, MATRIX, REAL, VECTOR
from bbstan.transforms.weighting.densities import PointwiseDensity
from bbstan.transforms.weighting.emitter import Emitter

_UNARY_FUNCTIONS = split_names(
    "exp expm1 log log1p log1m sqrt square inv inv_logit logit log1p_exp sin cos tanh"
)
_VECTOR_ARRAY = VECTOR.add_array_dimensions(1)


class NotVectorizableError(Exception):
    pass


def try_vectorize_loop(
    flow: DataFlow, loop: ast.For, site: Site, weights: Expr, keeps_constants: bool
) -> list[Stmt]:
    """Return weighted statements equivalent to `for (n in 1:N) { ...; site }`, or none if it cannot be vectorised."""
    try:
        return _Vectorizer(flow, loop, keeps_constants).vectorize_body(site, weights)
    except NotVectorizableError:
        return []


def _get_statements(body: Stmt) -> tuple[Stmt, ...]:
    return body.statements if isinstance(body, ast.Block) else (body,)


class _Vectorizer:
    def __init__(self, flow: DataFlow, loop: ast.For, keeps_constants: bool) -> None:
        self.sizes, self.loop, self.count = flow.sizes, loop, loop.high
        self.emitter = Emitter(flow.prefix, keeps_constants)
        self.all_rows = ast.Slice(ast.IntLiteral(1), self.count)
        nodes = list(loop.body.walk())
        self.locals = {node.symbol for node in nodes if isinstance(node, ast.Declare)}
        targets = [ast.get_root_name(node.target) for node in nodes if isinstance(node, ast.Assign)]
        self.varying_symbols = {loop.symbol, *self.locals, *(target.symbol for target in targets if target)}
        if any(isinstance(node, ast.Call) and node.function.endswith("_lp") for node in nodes):
            raise NotVectorizableError

    def vectorize_body(self, site: Site, weights: Expr) -> list[Stmt]:
        *statements, last = _get_statements(self.loop.body) or (None,)
        if last is not site.statement:
            raise NotVectorizableError
        for statement in statements:
            self._vectorize_statement(statement)
        term = site.expression
        if (
            isinstance(term, ast.Call)
            and term in site.frame.pointwise
            and self._is_varying(term.arguments[0])
        ):
            call = ast.Call(term.function, tuple(map(self._vectorize_density_argument, term.arguments)))
            density = PointwiseDensity(self.emitter, call)
            density.add_elements(self.emitter.hoist_operand(weights, self.count))
        else:
            self.emitter.add_term("dot_product($w, $terms)", w=weights, terms=self._to_vector(term))
        return self.emitter.statements

    def _is_varying(self, node: Node) -> bool:
        return not node.symbols.isdisjoint(self.varying_symbols)

    def _vectorize_density_argument(self, argument: Expr) -> Expr:
        if argument.type == INT and self._is_varying(argument):
            return self._gather_rows(argument)
        return self._vectorize_scalar(argument)

    def _vectorize_statement(self, statement: Stmt | None) -> None:
        statements = self.emitter.statements
        match statement:
            case ast.Declare():
                self._vectorize_declaration(statement)
            case ast.Assign(target, "=" | "+=" | "-=" as operator, value):
                vectorized = ast.Assign(self._vectorize_variable(target), operator, self._to_vector(value))
                statements.append(replace(vectorized, span=statement.span))
            case ast.For(_, low, high, body) if not (self._is_varying(low) or self._is_varying(high)):
                start = len(statements)
                for inner in _get_statements(body):
                    self._vectorize_statement(inner)
                statements[start:] = [replace(statement, body=ast.Block(tuple(statements[start:])))]
            case _:
                raise NotVectorizableError

    def _vectorize_declaration(self, declaration: ast.Declare) -> None:
        emitter, symbol, value = self.emitter, declaration.symbol, declaration.value
        if symbol.type == REAL:
            type_spec = create_type_spec(VECTOR, [self.count])
            emitter.statements.append(
                replace(declaration, type_spec=type_spec, value=value and self._to_vector(value))
            )
        elif symbol.type.rank == 1 and symbol.type.base != "int" and not self._is_varying(declaration):
            type_spec = create_type_spec(_VECTOR_ARRAY, [symbol.shape[0], self.count])
            emitter.statements.append(replace(declaration, type_spec=type_spec, value=None))
            if value:
                template = "$x[$i] = rep_vector($value[$i], $n);"
                emitter.add_loop(
                    symbol.shape[0],
                    build_statement(template, x=symbol, i=emitter.index, value=value, n=self.count),
                )
        else:
            raise NotVectorizableError

    def _vectorize_variable(self, node: Expr) -> Expr:
        """Vectorise a local scalar, an element of a local container, or the present row of an outer vector."""
        match node:
            case ast.Name(name, symbol=symbol) if symbol in self.locals and node.type == REAL:
                return create_variable(name, VECTOR)
            case ast.Index(ast.Name(name, symbol=symbol), (subscript,)) if symbol in self.locals:
                if subscript.type == INT and not self._is_varying(subscript):
                    return ast.Index(create_variable(name, _VECTOR_ARRAY), (subscript,))
            case ast.Index(ast.Name() as base, (ast.Name(symbol=self.loop.symbol),)) if base.type == VECTOR:
                return ast.Index(base, (self.all_rows,))
        raise NotVectorizableError

    def _to_vector(self, node: Expr) -> Expr:
        vectorized = self._vectorize_scalar(node)
        return vectorized if self._is_varying(node) else ast.Call("rep_vector", (vectorized, self.count))

    def _vectorize_scalar(self, node: Expr) -> Expr:
        """Return a scalar expression as a vector over the rows, or unchanged if it is the same in every row."""
        if not node.type.is_scalar:
            raise NotVectorizableError
        if not self._is_varying(node):
            return node
        match node:
            case ast.Index(base) if not self._is_varying(base):
                return ast.Call("to_vector", (self._gather_rows(node),))
            case ast.Name() | ast.Index():
                return self._vectorize_variable(node)
            case ast.Unary("+" | "-" as operator, operand):
                return ast.Unary(operator, self._vectorize_scalar(operand))
            case ast.Binary("*", row, vector) | ast.Call("dot_product", (row, vector)) if row.type.rank:
                return self._vectorize_row_product(row, vector)
            case ast.Binary(operator, left, right) if node.type == REAL or operator in ("+", "-", "*"):
                return self._vectorize_arithmetic(operator.lstrip("."), left, right)
            case ast.Call(overloads=()):
                return self._vectorize_call(node)
        raise NotVectorizableError

    def _vectorize_arithmetic(self, operator: str, left: Expr, right: Expr) -> Expr:
        operands = self._vectorize_scalar(left), self._vectorize_scalar(right)
        if operator == "^":
            is_square = isinstance(right, ast.IntLiteral) and right.value == 2
            return ast.Call("square", operands[:1]) if is_square else ast.Call("pow", operands)
        if operator not in ("+", "-", "*", "/"):
            raise NotVectorizableError
        is_elementwise = self._is_varying(right) and (
            operator == "/" or (operator == "*" and self._is_varying(left))
        )
        return ast.Binary(f".{operator}" if is_elementwise else operator, *operands)

    def _vectorize_call(self, call: ast.Call) -> Expr:
        match call.function, call.arguments:
            case "pow", (base, exponent):
                return self._vectorize_arithmetic("^", base, exponent)
            case "log_sum_exp", (ast.Name(symbol=symbol) as components,) if symbol in self.locals:
                emitter = self.emitter
                total = emitter.declare_local(VECTOR, [self.count], build_expression("$x[1]", x=components))
                step = build_statement(
                    "$total = log_sum_exp($total, $x[$i]);", total=total, x=components, i=emitter.index
                )
                emitter.add_loop(ast.Call("size", (components,)), step, start=2)
                return total
            case "exp", (ast.Index(ast.Name(symbol=Symbol(scope="parameters")) as a, (ast.Index() as row,)),):
                # In `exp(a[group[n]])` there are fewer parameters than rows.
                return build_expression("exp(to_vector($a))[$rows]", a=a, rows=self._vectorize_subscript(row))
            case function, arguments if (function in _UNARY_FUNCTIONS, len(arguments)) == (True, 1):
                return ast.Call(function, (self._to_vector(arguments[0]),))
            case "log_sum_exp", (first, second):
                return ast.Call("log_sum_exp", (self._to_vector(first), self._to_vector(second)))
            case "log_mix", (theta, first, second):
                # 1e-300 keeps the gradient finite where `theta` has been rounded to 0 or 1.
                template = "log_sum_exp(log($theta + 1e-300) + $first, log(1 - $theta + 1e-300) + $second)"
                first, second = self._to_vector(first), self._to_vector(second)
                return build_expression(
                    template, theta=self._vectorize_scalar(theta), first=first, second=second
                )
            case "normal_lpdf", (y, mu, sigma) if not self._is_varying(sigma):
                y, mu, sigma = map(self._vectorize_scalar, call.arguments)
                template = "normal_lpdf(0 | 0, $sigma) - 0.5 / square($sigma) * square($y - $mu)"
                return build_expression(template, y=y, mu=mu, sigma=sigma)
        raise NotVectorizableError

    def _vectorize_row_product(self, row: Expr, vector: Expr) -> Expr:
        """Turn `X[n] * beta` into `X * beta`."""
        is_matrix_row = isinstance(row, ast.Index) and row.base.type == MATRIX and len(row.subscripts) == 1
        if not is_matrix_row or vector.type != VECTOR or self._is_varying(vector):
            raise NotVectorizableError
        return ast.Binary("*", self._gather_rows(row), vector)

    def _gather_rows(self, node: Expr) -> Expr:
        """Return `x[n]`, `x[n, k]` or `a[g[n]]` for every n."""
        match node:
            case ast.Index(ast.Name(symbol=Symbol() as symbol) as base, subscripts) if not self._is_varying(
                base
            ):
                if sum(map(self._is_varying, subscripts)) == 1 and all(
                    item.type == INT for item in subscripts
                ):
                    subscripts = tuple(map(self._vectorize_subscript, subscripts))
                    has_row_count = symbol.scope == "data" and self.sizes.keys[
                        symbol.name
                    ] == self.sizes.get_key(self.count)
                    return (
                        base
                        if subscripts == (self.all_rows,) and has_row_count
                        else ast.Index(base, subscripts)
                    )
        raise NotVectorizableError

    def _vectorize_subscript(self, subscript: Expr) -> Expr:
        if isinstance(subscript, ast.Name) and subscript.symbol is self.loop.symbol:
            return self.all_rows
        return self._gather_rows(subscript) if self._is_varying(subscript) else subscript
