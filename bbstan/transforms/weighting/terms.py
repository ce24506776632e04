"""Rewrite the statements that add terms, so that each term is multiplied by its weights."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from bbstan.analysis.dataflow.frames import Frame
from bbstan.analysis.dataflow.values import ONE_ROW
from bbstan.analysis.refusals import create_refusal
from bbstan.analysis.terms.term import Form, Sum, Term
from bbstan.frontend import ast
from bbstan.frontend.ast import Expr, Stmt
from bbstan.frontend.printer import format_expression
from bbstan.frontend.rewriting import (
    Rewrites,
    build_expression,
    build_statement,
    build_statements,
    create_variable,
    join_statements,
    rewrite_nodes,
)
from bbstan.frontend.signatures import (
    VARIABLE_SUPPORT_FAMILIES,
    normalize_density_name,
    split_distribution_name,
)
from bbstan.frontend.types import INT, MATRIX, REAL
from bbstan.transforms.weighting.densities import PointwiseDensity, skip_if_zero_weight
from bbstan.transforms.weighting.emitter import Emitter, to_vector
from bbstan.transforms.weighting.vectorization import try_vectorize_loop
from bbstan.transforms.weighting.weights import WeightingPlan, WeightScope


class TermRewriter:
    """Collects the rewrites of one frame. A function whose terms need weights is copied for each call site."""

    def __init__(
        self, plan: WeightingPlan, frame: Frame, rewrites: Rewrites, caller: WeightScope | None = None
    ) -> None:
        self.plan, self.flow, self.frame, self.rewrites = plan, plan.flow, frame, rewrites
        self.weights = WeightScope(plan, frame, caller)

    def rewrite_frame(self, sums: Sequence[Sum]) -> None:
        self._rewrite_sums(sums)
        used_loops = {symbol.loop for symbol in self.plan.selector_symbols}
        for loop, counter in self.frame.counters.items():
            if loop in used_loops or self.flow.gathers:
                self.rewrites.update_node(loop, partial(_add_loop_counter, counter=counter.name))

    def _rewrite_sums(self, sums: Sequence[Sum]) -> None:
        for statement_sum in sums:
            if self.plan.prior_weight or any(map(self.plan.has_rows, statement_sum.terms)):
                self._rewrite_sum(statement_sum)

    def _has_scalar_weight(self, term: Term) -> bool:
        """Return False for a term whose elements, trials or parts have different weights."""
        rows = self.plan.get_rows(term)
        return not self.plan.has_rows(term) or (
            rows is not None and rows.axis == ONE_ROW and not self._has_trials(term)
        )

    def _get_scalar_weight(self, term: Term) -> Expr | None:
        """Return the weight of a term for which `_has_scalar_weight` holds, or None if that is 1."""
        if self.plan.get_rows(term):
            return self.weights.get_term_weights(term)
        return self.weights.get_prior_weight() if term.parameters and not _is_carried_total(term) else None

    def _has_trials(self, term: Term) -> bool:
        return len(term.groups) == 2 and term not in self.plan.term_weights

    def _has_variable_support(self, term: Term) -> bool:
        """Return True if parameters determine which values the term's outcome can take."""
        bounds = [term.node.lower, term.node.upper] if isinstance(term.node, ast.Truncated) else []
        has_variable_bound = any(self.frame.values[bound].parameters for bound in bounds if bound)
        return bool(
            self.plan.get_rows(term)
            and (has_variable_bound or term.value.families & VARIABLE_SUPPORT_FAMILIES)
        )

    # Whole statements

    def _rewrite_sum(self, statement_sum: Sum) -> None:
        site, terms = statement_sum
        if (counter := self.plan.counters.get(site)) and isinstance(site.statement, Stmt):
            self.rewrites.declare_counter(site.loops[0].node, counter)
            self.rewrites.insert_before(site.statement, build_statements("$counter += 1;", counter=counter))
        if isinstance(site.statement, ast.Call):
            self.plan.weighted_blocks.add(site.block)
            self._rewrite_lp_call(terms[0], site.statement)
            return
        # A constant term may take any weight.
        weighted_terms = [
            term for term in terms if term.parameters or _is_carried_total(term) or self.plan.has_rows(term)
        ]
        weights = [self._get_scalar_weight(term) for term in weighted_terms if self._has_scalar_weight(term)]
        are_scalars = len(weights) == len(weighted_terms)
        if are_scalars and not any(weights):
            return
        self.plan.weighted_blocks.add(site.block)
        has_one_weight = (
            are_scalars and len({weight and format_expression(weight) for weight in weights}) == 1
        )
        weight = weights[0] if has_one_weight else None
        if weight and self.plan.is_optimized and self._try_vectorize_loop(statement_sum):
            return
        if not weight or isinstance(site.statement, ast.Tilde) or site.expression.type.is_nested:
            self.rewrites.replace_node(site.statement, self._expand_sum(site.statement, terms))
            return
        weighted_sum = ast.Binary("*", weight, self._sum_elements(site.expression))
        if isinstance(site.statement, ast.TargetIncrement) and any(map(self._has_variable_support, terms)):
            self.rewrites.replace_node(
                site.statement, skip_if_zero_weight(weight, ast.TargetIncrement(weighted_sum))
            )
        else:
            self.rewrites.replace_node(site.expression, weighted_sum)

    def _expand_sum(self, statement: Stmt, terms: Sequence[Term]) -> list[Stmt]:
        """Return statements that are equivalent to `statement`, and add each term with its own weights."""

        def emit_terms(create_increment: Callable[[Expr], Stmt]) -> list[Stmt]:
            return [self._emit_term(term, create_increment) for term in terms]

        match statement:
            case ast.Tilde() | ast.TargetIncrement():
                return emit_terms(ast.TargetIncrement)
            case ast.Assign(target, "+=" | "-=" as operator):
                return emit_terms(partial(ast.Assign, target, operator))
        # `return`, `=` and a declaration need the sum as one expression.
        assert isinstance(statement, ast.Declare | ast.Assign | ast.Return)
        total = create_variable(f"{self.flow.prefix}sum", REAL)
        increments = emit_terms(partial(ast.Assign, total, "+="))
        template = "{ real $total = 0; $increments; $last; }"
        if isinstance(statement, ast.Declare):
            last: Stmt = ast.Assign(ast.Name(statement.name), "=", total)
            block = build_statement(template, total=total, increments=increments, last=last)
            return [replace(statement, value=ast.IntLiteral(0)), block]
        return [
            build_statement(
                template, total=total, increments=increments, last=replace(statement, value=total)
            )
        ]

    def _try_vectorize_loop(self, statement_sum: Sum) -> bool:
        """Replace a loop `for (n in 1:N)` whose last statement adds the term of row n."""
        (site, terms), sizes = statement_sum, self.flow.sizes
        term = next(filter(self.plan.get_rows, terms), None)
        rows = term and self.plan.get_rows(term)
        if not term or not rows or not site.loops or self.frame.caller:
            return False
        if not isinstance(site.statement, ast.Tilde | ast.TargetIncrement) or isinstance(
            site.expression, ast.Truncated
        ):
            return False
        match site.loops[-1].node, [selection.subscript for selection in rows.path]:
            case ast.For(name, ast.IntLiteral(1), ast.Name() as high) as loop, [ast.Name(index)] if (
                index == name
            ):
                if not sizes.try_evaluate_key(high.name) or any(map(self._has_variable_support, terms)):
                    return False
            case _:
                return False
        weights = self.plan.get_vector(term)
        if sizes.keys.get(rows.name) != sizes.get_key(high):
            weights = ast.Call("head", (weights, high))
        if statements := try_vectorize_loop(self.flow, loop, site, weights, self.plan.keeps_constants):
            self.rewrites.replace_node(loop, ast.Block(tuple(statements), span=site.statement.span))
        return bool(statements)

    # Single terms

    def _legalize_call(self, call: ast.Call) -> ast.Call:
        """Stan allows `~` in an `_lp` function, but not a call of `_lupdf`."""
        is_in_lp_function = self.frame.call and self.frame.call.function.endswith("_lp")
        return replace(call, function=normalize_density_name(call.function)) if is_in_lp_function else call

    def _sum_elements(self, expression: Expr) -> Expr:
        """Return an expression as the scalar that `target +=` would add."""
        if expression.type.rank:
            return ast.Call("sum", (expression,))
        return self._legalize_call(expression) if isinstance(expression, ast.Call) else expression

    def _emit_term(self, term: Term, create_increment: Callable[[Expr], Stmt]) -> Stmt:
        emitter = Emitter(
            self.flow.prefix,
            self.plan.keeps_constants,
            lambda weighted: create_increment(_apply_coefficients(term, weighted)),
        )
        has_scalar_weight = self._has_scalar_weight(term)
        if term.call and (
            isinstance(term.node, ast.Truncated) or (term.form is Form.DENSITY and not has_scalar_weight)
        ):
            self._emit_density(emitter, term, term.call)
        elif has_scalar_weight:
            weight = self._get_scalar_weight(term)
            summand = (
                emitter.hoist_operand(term.node)
                if term.node.type.is_nested
                else self._sum_elements(term.node)
            )
            emitter.add_weighted_sum(summand, weight)
            if weight and self._has_variable_support(term):
                return skip_if_zero_weight(weight, join_statements(emitter.statements))
        elif term.form is Form.ACCUMULATOR:
            self._rewrite_sums(term.parts)
            emitter.add_weighted_sum(term.node, None)
        elif term.call and term.form is Form.CALL:
            emitter.add_weighted_sum(self._call_weighted_copy(term, term.call), None)
        elif term.form is Form.ROW_COUNT:
            emitter.add_term("sum(head($w, $n))", w=self.weights.get_term_weights(term), n=term.node)
        elif term.form is Form.MIXTURE:
            self._emit_mixture(emitter, term)
        else:
            self._emit_container(emitter, term)
        return join_statements(emitter.statements)

    def _emit_density(self, emitter: Emitter, term: Term, call: ast.Call) -> None:
        if any(argument.type.base == "unknown" for argument in call.arguments):
            cause = "cannot infer the type of an argument here."
            raise create_refusal(
                self.flow.program, term.site.statement, cause, "Assign it to a variable first."
            )
        density = PointwiseDensity(emitter, self._legalize_call(call), self.plan.is_optimized)
        rows = self.plan.get_rows(term)

        def get_weights(group_index: int) -> Expr:
            if not rows:
                return self._get_scalar_weight(term) or ast.IntLiteral(1)
            weights = self.weights.get_term_weights(term, group_index)
            if rows.axis == ONE_ROW:
                return weights
            return emitter.hoist_operand(
                weights if rows.is_exact else ast.Call("head", (weights, density.count)), density.count
            )

        if self._has_trials(term):
            density.add_trials(get_weights(0), get_weights(1))
        else:
            lower, upper = (
                (term.node.lower, term.node.upper) if isinstance(term.node, ast.Truncated) else (None, None)
            )
            density.add_elements(get_weights(0), lower, upper, self._has_variable_support(term))

    def _emit_mixture(self, emitter: Emitter, term: Term) -> None:
        theta, components = (emitter.hoist_operand(argument.node) for argument in term.arguments)
        weighted = build_expression(
            "$w[$i] * log_sum_exp(log($theta) + to_vector($components[$i]))",
            w=self.weights.get_term_weights(term),
            i=emitter.index,
            theta=to_vector(theta),
            components=components,
        )
        emitter.add_loop(ast.Call("size", (components,)), emitter.create_increment(weighted))

    def _emit_container(self, emitter: Emitter, term: Term) -> None:
        """Add a container's elements, or the terms of a dot product, with a weight for each row."""
        rows, weights, container = self.plan.get_rows(term), self.weights.get_term_weights(term), term.node
        assert rows
        if term.form is Form.DOT_PRODUCT:
            factors = tuple(to_vector(argument.node) for argument in term.arguments)
            container = ast.Call("square", factors) if len(factors) == 1 else ast.Binary(".*", *factors)
        if rows.is_exact and container.type.rank == 1:
            emitter.add_term("dot_product($w, $x)", w=weights, x=to_vector(container))
        elif container.type.base in ("unknown", "tuple"):
            cause = "cannot split this container among the rows."
            raise create_refusal(
                self.flow.program, term.site.statement, cause, "Add it one row at a time, in a loop."
            )
        else:
            emitter.add_weighted_sum(emitter.hoist_operand(container), weights, rows.axis)

    # Calls of the program's functions

    def _copy_function(self, term: Term, call: ast.Call) -> tuple[str, list[Expr]]:
        """Add a weighted copy of the callee, if it needs one, and return the copy's name and extra arguments."""
        callee = TermRewriter(self.plan, self.frame.callees[call], Rewrites(), self.weights)
        callee.rewrite_frame(term.parts)
        if not call.definition or not callee.rewrites:
            return "", []
        (definition,) = rewrite_nodes([call.definition], callee.rewrites)
        name = f"{self.flow.prefix}{len(self.plan.function_copies) + 1}_{definition.name}"
        arguments = (*definition.arguments, *callee.weights.formal_arguments)
        self.plan.function_copies.append(replace(definition, name=name, arguments=arguments))
        return name, callee.weights.actual_arguments

    def _rewrite_lp_call(self, term: Term, call: ast.Call) -> None:
        name, weights = self._copy_function(term, call)
        if name:
            # Its arguments may contain other `_lp` calls, so it is built from the rewritten call.
            self.rewrites.update_node(call, lambda rebuilt: ast.Call(name, (*rebuilt.arguments, *weights)))

    def _call_weighted_copy(self, term: Term, call: ast.Call) -> Expr:
        name, weights = self._copy_function(term, call)
        arguments, suffix = call.arguments, self._legalize_call(call).suffix
        if call.is_reduce_sum and isinstance(function := arguments[0], ast.Name):
            # One slice that holds every row.
            arguments = (arguments[1], ast.IntLiteral(1), ast.Call("size", arguments[1:2]), *arguments[3:])
            suffix = split_distribution_name(function.name)[1]
        return ast.Call(f"{name.rpartition('_')[0]}_{suffix}" if suffix else name, (*arguments, *weights))


def _is_carried_total(term: Term) -> bool:
    """Return True for the `total` on the right of `total = total + ...`, whose terms are already weighted."""
    return term.form is Form.ACCUMULATOR and not term.parts


def _apply_coefficients(term: Term, expression: Expr) -> Expr:
    for operator, operand in reversed(term.scalings):
        if operator == "*":
            expression = ast.Binary("*", operand, expression)
        else:
            # Splitting `(N - 1) / 2.0 / K` must not make `1 / K` an integer division.
            expression = ast.Binary(
                "/", expression, build_expression("1.0 * $x", x=operand) if operand.type == INT else operand
            )
    return ast.Unary("-", expression) if term.is_negated else expression


def _add_loop_counter(loop: ast.ForEach, counter: str) -> Stmt:
    """Give `for (x in xs)` a variable that holds the position of x."""
    # Stan's manual and its compiler disagree on the order of a matrix's elements.
    container = to_vector(loop.container) if loop.container.type == MATRIX else loop.container
    body = ast.Block(build_statements("$counter += 1; $body;", counter=counter, body=loop.body))
    return build_statement(
        "{ int $counter = 0; $loop; }", counter=counter, loop=replace(loop, container=container, body=body)
    )
