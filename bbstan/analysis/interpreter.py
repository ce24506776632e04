"""The abstract interpreter: scopes, branches, loop fixed points and calls, for any domain.

Abstract interpretation (Cousot and Cousot, 1977) runs a program with a description in place of each value. It
takes both sides of a branch and joins the results, and repeats a loop until the descriptions stop changing. The
`Interpreter` decides the order in which statements run. A `Domain` defines the descriptions, and what a statement
without control flow does to them.
"""

from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from typing import Generic, TypeVar

from bbstan.errors import LimitExceededError
from bbstan.frontend import ast
from bbstan.frontend.ast import Call, FunctionDefinition, Loop, Node, Stmt, Symbol

MAX_LOOP_DEPTH = 12
MAX_CALL_DEPTH = 20
MAX_ITERATIONS = 50
"""Iterations towards one loop's fixed point."""
MAX_STEPS = 300_000
"""Expressions evaluated in one run. Nested loops and calls multiply the cost, so the limits above do not bound it."""

Store = TypeVar("Store")
"""What a domain knows of all variables at one point. It is immutable, and `==` detects the fixed point."""


class BudgetExceededError(LimitExceededError):
    """The program's loops and calls nest too deeply to analyse."""

    def __init__(self, node: Node, cause: str) -> None:
        super().__init__(cause)
        self.node = node


class JumpTaken(Exception):
    """Raised by a domain that unrolls loops, when a `break`, `continue` or `return` certainly runs."""

    def __init__(self, statement: Stmt) -> None:
        self.statement = statement


class Domain(ABC, Generic[Store]):
    """The hooks that the interpreter calls. They read and replace `store`."""

    store: Store

    @abstractmethod
    def execute_statement(self, statement: Stmt) -> None:
        """Apply a statement that contains no other statement, including `break`, `continue` and `return`."""

    @abstractmethod
    def join_stores(self, first: Store, second: Store) -> Store:
        """Return a store that allows for either path, with the variables of `first`."""

    def exit_scope(self, symbols: Sequence[Symbol]) -> None:
        """Forget variables that go out of scope."""
        return

    def select_branch(self, statement: ast.If) -> bool | None:
        """Return the condition's value if it is known, so that only that branch runs."""
        return None

    def enter_branches(self, statement: ast.If) -> AbstractContextManager[bool | None]:
        """Return a context around both branches. If it yields True, the domain has handled the whole statement."""
        return nullcontext()

    def unroll_loop(self, loop: Loop) -> Generator[None, None, None] | None:
        """Return a generator that yields before each iteration if they are known, or None to find a fixed point."""
        return None

    def enter_loop(self, loop: Loop) -> AbstractContextManager[None]:
        """Return a context around the whole loop, in which to evaluate its header and bind its variable."""
        return nullcontext()

    def begin_iteration(self, loop: Loop) -> None:
        """Prepare for one run of the body. A `while` loop's condition is evaluated here."""
        return

    def end_iteration(self, loop: Loop) -> Store:
        """Return the store as the next iteration finds it. `store` has joined every `break` and `continue`."""
        return self.store

    def exit_loop(self, loop: Loop, entry_store: Store) -> None:
        """Go from the store after the last iteration to the store after the loop, which may not have run at all."""
        self.store = self.join_stores(entry_store, self.store)


class Interpreter(Generic[Store]):
    """Runs statements in a domain."""

    def __init__(self, domain: Domain[Store], max_steps: int = MAX_STEPS) -> None:
        self.domain, self.max_steps = domain, max_steps
        self.loops: tuple[Loop, ...] = ()
        """The enclosing loops, outermost first, including those of the callers."""
        self.calls: tuple[Call, ...] = ()
        """The calls that lead to the present function, outermost first."""
        self._jump_stores: list[Store] = []
        self._step_count = 0

    def run_statements(self, statements: Iterable[Stmt]) -> None:
        """Run a block's top-level statements, whose variables stay in scope."""
        for statement in statements:
            match statement:
                case ast.Block(children):
                    self._run_in_scope(children)
                case ast.If():
                    self._run_branches(statement)
                case ast.For() | ast.ForEach() | ast.While():
                    self._run_loop(statement)
                case _:
                    if isinstance(statement, ast.Break | ast.Continue):
                        self._jump_stores.append(self.domain.store)
                    self.domain.execute_statement(statement)

    def count_steps(self, node: Node, step_count: int = 1) -> None:
        """Charge the evaluation of `node` against `max_steps`. A domain calls this for each expression."""
        self._step_count += step_count
        if self._step_count > self.max_steps:
            raise BudgetExceededError(node, "the program's loops and calls nest too deeply to analyse.")

    def can_enter_call(self, call: Call) -> bool:
        """Return False for a built-in function, a recursive call, or a call past `MAX_CALL_DEPTH`."""
        is_recursive = any(active.definition is call.definition for active in self.calls)
        return call.definition is not None and not is_recursive and len(self.calls) < MAX_CALL_DEPTH

    @contextmanager
    def enter_call(self, call: Call, callee_store: Store) -> Iterator[FunctionDefinition]:
        """Switch to a callee's store. Within the context, bind the arguments and run the definition's body."""
        assert call.definition is not None
        caller_store, caller_calls = self.domain.store, self.calls
        self.domain.store, self.calls = callee_store, (*caller_calls, call)
        yield call.definition
        self.domain.store, self.calls = caller_store, caller_calls

    def _run_in_scope(self, statements: Sequence[Stmt]) -> None:
        self.run_statements(statements)
        if symbols := [statement.symbol for statement in statements if isinstance(statement, ast.Declare)]:
            self.domain.exit_scope(symbols)

    def _run_branches(self, statement: ast.If) -> None:
        domain = self.domain
        then_body, else_body = (
            [statement.then_branch],
            [statement.else_branch] if statement.else_branch else [],
        )
        if (condition := domain.select_branch(statement)) is not None:
            self._run_in_scope(then_body if condition else else_body)
            return
        with domain.enter_branches(statement) as is_handled:
            if not is_handled:
                entry_store = domain.store
                self._run_in_scope(then_body)
                then_store, domain.store = domain.store, entry_store
                self._run_in_scope(else_body)
                domain.store = domain.join_stores(then_store, domain.store)

    def _run_iterations(self, loop: Loop, iterations: Generator[None, None, None]) -> None:
        with closing(iterations):
            for _ in iterations:
                try:
                    self._run_in_scope([loop.body])
                except JumpTaken as jump:
                    if isinstance(jump.statement, ast.Return):
                        raise
                    if isinstance(jump.statement, ast.Break):
                        return

    def _run_loop(self, loop: Loop) -> None:
        if iterations := self.domain.unroll_loop(loop):
            self._run_iterations(loop, iterations)
            return
        if len(self.loops) >= MAX_LOOP_DEPTH:
            raise BudgetExceededError(loop, f"loops nest more than {MAX_LOOP_DEPTH} deep here.")
        outer_loops, outer_jump_stores, entry_store = self.loops, self._jump_stores, self.domain.store
        with self.domain.enter_loop(loop):
            self.loops = (*outer_loops, loop)
            self._iterate_to_fixed_point(loop)
            self.domain.exit_loop(loop, entry_store)
            self.loops, self._jump_stores = outer_loops, outer_jump_stores

    def _iterate_to_fixed_point(self, loop: Loop) -> None:
        """Run the body until the store at its start stops growing. Leave the store of the last iteration's end."""
        domain = self.domain
        for _ in range(MAX_ITERATIONS):
            start_store, self._jump_stores = domain.store, []
            domain.begin_iteration(loop)
            self._run_in_scope([loop.body])
            for jump_store in self._jump_stores:
                domain.store = domain.join_stores(domain.store, jump_store)
            next_store = domain.join_stores(start_store, domain.end_iteration(loop))
            if next_store == start_store:
                return
            domain.store = next_store
        raise BudgetExceededError(
            loop, f"the analysis of this loop did not converge in {MAX_ITERATIONS} iterations."
        )
