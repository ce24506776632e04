"""Removal of the state that stanli's partial evaluator keeps from before runtime control flow.

stanli folds what it can at loading, and compiles every other branch or loop to a separate register program. The two
disagree about variables in four ways, and each function here corrects one.
"""

from bbstan.engines.embedded import mir
from bbstan.engines.embedded.mir import Leaf, Statement
from bbstan.engines.embedded.passes.dependence import Dependence


def invalidate_stale_values(procedure: list[Statement], dependence: Dependence) -> None:
    """Insert `s = s;` between a compound statement that assigns to `s` and the next read of `s`.

    After `real s = 0; if (a > 0) s = 1;` stanli still uses 0 for `s` in a condition or an index. An unconditional
    assignment discards the constant.
    """
    _Invalidator(dependence).process_body(procedure)


def clear_data_labels(procedure: list[Statement], dependence: Dependence) -> None:
    """Label no real that reads a local as data: a register program evaluates it with the values from before it began.

    A direct argument keeps its label if the callee can require it, or if it decides which constants a density drops.
    """
    expressions = mir.list_expressions(procedure)
    exempt = {
        argument
        for node in expressions
        if isinstance(node, mir.Call)
        and (
            node.drops_constants
            or node.library == mir.Library.USER
            or any(a.type.leaf == Leaf.UNKNOWN for a in node.arguments)
        )
        for argument in node.arguments
    }
    local_readers: set[mir.Expression] = set()
    for node in reversed(expressions):
        is_local = isinstance(node, mir.Variable) and node.name in dependence.local_names
        if is_local or not local_readers.isdisjoint(node.operands):
            local_readers.add(node)
            if node.type[:3] == (Leaf.REAL, 0, True) and node not in exempt:
                node.type = node.type._replace(is_data=False)


def bind_data_first(section: list[Statement], data_names: set[str]) -> None:
    """Start the section by reading each data variable that a compound statement reads.

    stanli allocates a data variable at its first use. If that is in a register program that it then abandons, it
    reuses the storage for other values, but still folds them to the data variable's value.
    """
    variables = _find_variables(mir.list_expressions(statement for statement in section if statement.bodies))
    for name, variable in variables.items():
        value_type = variable.type._replace(is_data=True)
        if name not in data_names or value_type[:2] == mir.INT[:2] or value_type.is_promoted:
            continue
        data, copy = mir.Variable(name, value_type), mir.create_variable(f"{name}_bound__", value_type)
        statements = [mir.declare_variable(copy), mir.Assign(copy.name, data)]
        if not value_type.is_scalar:
            statements = [mir.If(mir.create_call("num_elements", mir.INT, data), statements)]
        section[:0] = statements


def release_branch_locals(
    statements: list[Statement], dependence: Dependence, is_in_loop: bool = False
) -> None:
    """End a branch in a loop by redeclaring its locals as integers, if its condition can be folded only sometimes.

    When stanli folds a branch in one iteration, its locals stay in scope. If a later iteration's register program
    skips the branch, it exports those locals uninitialised, and crashes. It never exports a newly declared integer.
    """
    for index, statement in enumerate(statements):
        for body in statement.bodies:
            release_branch_locals(body, dependence, is_in_loop or isinstance(statement, mir.For | mir.While))
        if (
            is_in_loop
            and isinstance(statement, mir.If | mir.For)
            and dependence.may_be_folded_sometimes(statement)
        ):
            names = set().union(*(_find_foldable_locals(body, dependence) for body in statement.bodies))
            declarations = [mir.declare_variable(mir.Variable(name, mir.INT)) for name in sorted(names)]
            if isinstance(statement, mir.If):
                (statement.else_body or statement.then_body).extend(declarations)
            elif declarations:
                is_entered = mir.create_call("Geq__", mir.INT, statement.upper, statement.lower)
                statements[index] = mir.If(is_entered, [statement, *declarations])


def _find_foldable_locals(statements: list[Statement], dependence: Dependence) -> set[str]:
    """Return the locals that are not under control flow which always runs as a register program."""
    names = {statement.name for statement in statements if isinstance(statement, mir.Declare)}
    for statement in statements:
        is_foldable = not dependence.is_runtime_control(statement) or dependence.may_be_folded_sometimes(
            statement
        )
        for body in statement.bodies if is_foldable and not isinstance(statement, mir.While) else ():
            names |= _find_foldable_locals(body, dependence)
    return names


def _find_variables(expressions: list[mir.Expression]) -> dict[str, mir.Variable]:
    return {node.name: node for node in expressions if isinstance(node, mir.Variable)}


class _Invalidator:
    def __init__(self, dependence: Dependence) -> None:
        self.dependence = dependence

    def process_body(self, statements: list[Statement]) -> set[str]:
        """Insert the assignments, and return the outer variables that `statements` can leave stale.

        Each is deferred until its variable is read, because inside a loop it can disable a faster executor.
        """
        pending_names: set[str] = set()
        stale_names: set[str] = set()
        output: list[Statement] = []
        for statement in statements:
            assignments = self.create_assignments(pending_names, statement)
            output += [*assignments, statement]
            if assignments:
                pending_names -= {assignment.name for assignment in assignments}
            if statement.bodies:
                new_names = self.process_compound(statement)
                pending_names |= new_names
                stale_names |= new_names
        statements[:] = output
        return stale_names - {
            statement.name for statement in statements if isinstance(statement, mir.Declare)
        }

    def process_compound(self, statement: Statement) -> set[str]:
        """Any compound statement may run as runtime control flow: stanli also does that for some that it could fold."""
        local_names = {
            node.name for node in mir.list_statements([statement]) if isinstance(node, mir.Declare)
        }
        stale_names = mir.get_assigned_names([statement]) - local_names
        nested_stale_names = set().union(*map(self.process_body, statement.bodies))
        if isinstance(statement, mir.For | mir.While) and nested_stale_names:
            statement.body[:0] = self.create_assignments(
                nested_stale_names & self.find_folded_reads(statement), statement
            )
        return stale_names

    def find_folded_reads(self, statement: Statement) -> set[str]:
        """Return what the next iteration could read stale. Inside a runtime branch, stanli reads reals correctly."""
        names = mir.get_variable_names(statement.expressions)
        if isinstance(statement, mir.If) and self.dependence.is_runtime_control(statement):
            variables = _find_variables(mir.list_expressions([statement]))
            return names | {
                name
                for name, node in variables.items()
                if node.type.leaf == Leaf.INT or node.type.is_promoted
            }
        return names.union(*(self.find_folded_reads(nested) for body in statement.bodies for nested in body))

    def create_assignments(self, names: set[str], reader: Statement) -> list[mir.Assign]:
        """Return `name = name;` for each of `names` that `reader` reads."""
        variables = _find_variables(mir.list_expressions([reader])) if names else {}
        assignments = []
        for name in sorted(names & variables.keys()):
            value_type = variables[name].type
            if value_type.is_promoted:
                value_type = value_type._replace(leaf=Leaf.INT, is_promoted=False)
            assignments.append(mir.Assign(name, mir.Variable(name, value_type)))
        return assignments
