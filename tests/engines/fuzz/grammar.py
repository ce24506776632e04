"""A seeded grammar of Stan programs. Every production returns the same code in Stan and in Python.

All programs share one set of top-level declarations, so `render_stan` can merge many of them for one CmdStan compile.
Indices are in range and loops terminate by construction: every integer is non-negative, and is reduced modulo a
small constant when it is stored.
"""

import random
from contextlib import contextmanager
from dataclasses import dataclass
from textwrap import indent
from typing import NamedTuple

LONG_SIZE = 34
"""stanli uses other executors for loops of 32 or more iterations."""
BLOCKS = ("transformed data", "transformed parameters", "model", "generated quantities")


class Code(NamedTuple):
    stan: str
    python: str


def format_code(stan, python, *parts):
    """Fill a pair of templates. `python=None` reuses the Stan template."""
    parts = [part if isinstance(part, Code) else Code(str(part), str(part)) for part in parts]
    return Code(
        stan.format(*(part.stan for part in parts)),
        (python or stan).format(*(part.python for part in parts)),
    )


def join_code(parts, separator="\n"):
    return format_code(separator.join(["{}"] * len(parts)), None, *parts)


def nest_code(header, body):
    return Code(
        f"{header.stan} {{\n{indent(body.stan, '  ')}\n}}",
        f"{header.python}:\n{indent(body.python or 'pass', ' ')}",
    )


@dataclass(frozen=True)
class Variable:
    name: str
    kind: str
    """A key of `DECLARED_TYPES`."""
    writable: bool = False
    maximum: int | None = None
    """Set for a loop variable that ranges over `1:maximum`, which can be an index as it is."""


@dataclass(frozen=True)
class Function:
    name: str
    return_kind: str
    argument_kinds: tuple[str, ...]


DECLARED_TYPES = {
    "int": "int",
    "index": "int",  # always in 1:4
    "real": "real",
    "vector": "vector[4]",
    "ints": "array[4] int",
    "reals": "array[4] real",
    "matrix": "matrix[4, 4]",
    "vectors": "array[4] vector[4]",
    "long": f"vector[{LONG_SIZE}]",
    "sized": None,  # a vector whose size is an expression
}
UNSIZED_TYPES = {"index": "int", "ints": "array[] int", "reals": "array[] real", "long": "vector"}
INTEGER_KINDS = ("int", "index", "ints")
DATA = {"K": "index", "d": "real", "u": "vector", "p": "ints", "D": "matrix", "y": "long"}
PARAMETERS = {"x": "real", "z": "vector"}
OUTPUTS = {
    "transformed data": {"td_real": "real", "td_int": "int", "td_vector": "vector"},
    "transformed parameters": {"tp_real": "real", "tp_vector": "vector"},
    "model": {"total": "real"},
    "generated quantities": {"gq_real": "real", "gq_int": "int", "gq_vector": "vector"},
}
INITIAL_VALUES = {"real": "0.25", "int": "1", "vector": "u"}
FOR_HEADER = "for ({} in ({}):({}))", "for {} in count({}, lambda: {})"
SAMPLING_STATEMENT = "{} ~ normal(x + {}, 1);", "increment(-({} - x - {}) ** 2 / 2)"
"""The location always depends on a parameter, so Stan drops the normalising constant and nothing else."""


class RandomProgram(NamedTuple):
    seed: int
    functions: Code
    blocks: dict[str, Code]
    has_container_ternary: bool
    """CmdStan's C++ does not always compile for a `?:` between containers of data and of parameters."""


class Generator:
    def __init__(self, seed):
        self.seed, self.rng = seed, random.Random(seed)
        self.scope, self.functions, self.name_count = [], [], 0
        self.loop_depth, self.iteration_count, self.call_count = 0, 1, 0
        self.return_kind, self.has_target, self.has_container_ternary = None, False, False
        # Varying these between programs gives some that are dense in each feature and some that lack it.
        self.real_condition_rate = self.rng.choice([0, 0.4, 0.9])
        self.jump_weight = self.rng.choice([0, 2, 4])
        self.size_weight = self.rng.choice([0, 0, 2])

    def choose_production(self, *options):
        """Call one of the `(weight, production)` pairs."""
        weights, productions = zip(*options, strict=True)
        return self.rng.choices(productions, weights)[0]()

    def make_name(self, prefix):
        self.name_count += 1
        return f"{prefix}{self.name_count}"

    def list_variables(self, kind, writable=False):
        return [v for v in self.scope if v.kind == kind and (v.writable or not writable)]

    def pick_variable(self, kind, writable=False):
        """Prefers recent declarations, so that values flow between neighbouring statements."""
        variables = self.list_variables(kind, writable)
        return self.rng.choices(variables, [(1 + rank) ** 2 for rank in range(len(variables))])[0].name

    def make_option(self, weight, kind, stan, python, *productions, writable=False):
        """An option whose first part is a variable of `kind`. Its weight is 0 if none is in scope."""
        return (
            weight * bool(self.list_variables(kind, writable)),
            lambda: format_code(
                stan, python, self.pick_variable(kind, writable), *(p() for p in productions)
            ),
        )

    @contextmanager
    def enter_scope(self, *variables, iterations=None):
        saved = self.scope, self.loop_depth, self.iteration_count
        self.scope = [*self.scope, *variables]
        if iterations:
            self.loop_depth, self.iteration_count = self.loop_depth + 1, self.iteration_count * iterations
        yield
        self.scope, self.loop_depth, self.iteration_count = saved

    # Expressions

    def generate_constant(self):
        return format_code("({})", None, round(self.rng.uniform(-1, 1), 3) + 0.0005)

    def generate_parameter(self):
        """A real that depends on the parameters, where one is in scope."""
        return format_code("{}", None, next((v.name for v in self.scope if v.name in ("x", "a")), "d"))

    def generate_index(self, size=4):
        counters = [v.name for v in self.scope if v.maximum and v.maximum <= size]
        return self.choose_production(
            (6 * bool(counters), lambda: format_code("{}", None, self.rng.choice(counters))),
            (3, lambda: format_code("{}", None, self.rng.randint(1, size))),
            self.make_option(3 * (size >= 4), "index", "{}", None),
            self.make_option(size >= 4, "ints", "{}[{}]", "take({}, {})", lambda: self.generate_index(4)),
            (0.4, lambda: format_code("1 + {} % {}", None, self.generate_int(0), size)),
            (0.4, lambda: format_code("min(1 + {}, {})", None, self.generate_int(0), size)),
        )

    def make_call_option(self, kind, depth, weight=3):
        functions = [f for f in self.functions if f.return_kind == kind and not f.name.endswith("_lp")]
        is_allowed = bool(functions) and depth > 0 and self.call_count < 4
        return weight * is_allowed, lambda: self.generate_call(self.rng.choice(functions), depth - 1)

    def generate_call(self, function, depth, first_argument=None):
        self.call_count += 1
        arguments = [self.generate_expression(kind, depth) for kind in function.argument_kinds]
        if self.rng.random() < 0.5:
            arguments[0] = self.generate_parameter()
        arguments[0] = first_argument or arguments[0]
        return format_code("{}({})", None, function.name, join_code(arguments, ", "))

    def generate_int(self, depth):
        def make_operand():
            return self.generate_int(depth - 1)

        return self.choose_production(
            (1.5, lambda: format_code("{}", None, self.rng.randint(0, 4))),
            self.make_option(5, "int", "{}", None),
            self.make_option(3, "index", "{}", None),
            self.make_option(depth, "ints", "{}[{}]", "take({}, {})", self.generate_index),
            self.make_option(depth, "sized", "rows({})", "len({})"),
            (2 * depth, lambda: format_code("({} + {})", None, make_operand(), make_operand())),
            (depth / 2, lambda: format_code("({} * {} % 5)", None, make_operand(), make_operand())),
            (depth / 2, lambda: format_code("({} %/% 2)", "({} // 2)", make_operand())),
            (depth / 2, lambda: format_code("min({}, {})", None, make_operand(), make_operand())),
            (depth / 2, lambda: format_code("{}", "int({})", self.generate_condition(depth - 1))),
            (depth / 2, lambda: self.generate_ternary("int", depth)),
            self.make_call_option("int", depth),
        )

    def generate_real(self, depth):
        def make_operand():
            return self.generate_real(depth - 1)

        def make_vector():
            return self.generate_vector(depth - 1)

        index = self.generate_index
        return self.choose_production(
            (1, self.generate_constant),
            self.make_option(6, "real", "{}", None),
            (2, self.generate_parameter),
            self.make_option(3, "vector", "{}[{}]", "take({}, {})", index),
            self.make_option(1, "reals", "{}[{}]", "take({}, {})", index),
            self.make_option(1, "matrix", "{}[{}, {}]", "take({}, {}, {})", index, index),
            self.make_option(1, "vectors", "{}[{}][{}]", "take({}, {}, {})", index, index),
            self.make_option(1, "long", "{}[{}]", "take({}, {})", lambda: index(LONG_SIZE)),
            self.make_option(2, "sized", "sum({})", "np.sum({})"),
            self.make_option(2, "sized", "{0}[rows({0})]", "{0}[-1]"),
            (1, lambda: format_code("(0.3 * {})", None, self.generate_int(max(depth - 1, 0)))),
            (
                5 * depth,
                lambda: format_code(
                    "({} {} {})", None, make_operand(), self.rng.choice("+-*"), make_operand()
                ),
            ),
            (
                2 * depth,
                lambda: format_code(
                    "{0}({1})", "np.{0}({1})", self.rng.choice(["sin", "tanh"]), make_operand()
                ),
            ),
            (
                depth,
                lambda: format_code("dot_product({}, {})", "np.dot({}, {})", make_vector(), make_vector()),
            ),
            (
                depth,
                lambda: format_code(
                    "normal_lpdf({} | {}, 2)", "normal({}, {}, 2)", make_vector(), make_operand()
                ),
            ),
            (
                depth,
                lambda: format_code("sum({})", "np.sum({})", self.generate_slice(self.rng.randint(1, 3))),
            ),
            self.make_option(
                depth * self.size_weight / 2, "vector", "sum({}[1:{}])", "np.sum({}[:{}])", index
            ),
            self.make_option(
                depth * self.size_weight / 4,
                "vector",
                "log_sum_exp({}[1:{}])",
                "np.log(np.sum(np.exp({}[:{}])))",
                index,
            ),
            (depth, lambda: self.generate_ternary("real", depth)),
            self.make_call_option("real", depth, weight=8),
        )

    def generate_range(self, length):
        start = self.generate_index(5 - length)
        if start.stan.isdigit():
            return format_code("{}:{}", "span({}, {})", start, int(start.stan) + length - 1)
        return format_code("({0}):({0} + {1})", "span({0}, {0} + {1})", start, length - 1)

    def generate_slice(self, length):
        def make_span():
            return self.generate_range(length)

        return self.choose_production(
            self.make_option(4, "vector", "{}[{}]", "take({}, {})", make_span),
            self.make_option(1, "matrix", "{}[{}, {}]", "take({}, {}, {})", make_span, self.generate_index),
        )

    def generate_vector(self, depth):
        def make_operand():
            return self.generate_vector(depth - 1)

        def make_real():
            return self.generate_real(depth - 1)

        index = self.generate_index
        return self.choose_production(
            self.make_option(5, "vector", "{}", None),
            self.make_option(1, "matrix", "{}[:, {}]", "take({}, span(1, 4), {})", index),
            self.make_option(1, "matrix", "{}[{}]'", "take({}, {})", index),
            self.make_option(1, "vectors", "{}[{}]", "take({}, {})", index),
            self.make_option(1, "reals", "to_vector({})", "{}"),
            self.make_option(2, "vector", "{}[{}]", "take({}, {})", lambda: self.generate_ints(0)),
            self.make_option(1, "vector", "reverse({})", "{}[::-1]"),
            self.make_option(depth, "matrix", "tanh({} * {})", "np.tanh({} @ {})", make_operand),
            (2 * depth, lambda: format_code("({} * {})", None, make_real(), make_operand())),
            (2 * depth, lambda: format_code("({} - {})", None, make_operand(), make_operand())),
            (depth, lambda: format_code("sin({} .* {})", "np.sin({} * {})", make_operand(), make_operand())),
            (
                depth,
                lambda: format_code("[{}]'", "make([{}])", join_code([make_real() for _ in range(4)], ", ")),
            ),
            (
                depth,
                lambda: format_code(
                    "append_row({}, {})", "np.append({}, {})", self.generate_slice(3), make_real()
                ),
            ),
            (depth, lambda: self.generate_ternary("vector", depth)),
            self.make_call_option("vector", depth, weight=8),
        )

    def generate_ints(self, _depth):
        """Every element is a valid index."""
        indices = join_code([self.generate_index() for _ in range(4)], ", ")
        return self.choose_production(
            self.make_option(4, "ints", "{}", None),
            self.make_option(1, "ints", "{0}[{0}]", "take({0}, {0})"),
            (1, lambda: format_code("{{{}}}", "np.array([{}])", indices)),
        )

    def generate_expression(self, kind, depth):
        def make_vector():
            return self.generate_vector(max(depth - 1, 0))

        if kind in DATA:  # an argument that passes this data variable on
            return Code(kind, kind)
        if kind == "index":
            return self.choose_production(
                (3, self.generate_index),
                (depth, lambda: self.generate_ternary(kind, depth)),
                self.make_call_option(kind, depth),
            )
        if kind in ("int", "real", "vector", "ints"):
            return getattr(self, f"generate_{kind}")(depth)
        constructors = {
            "reals": lambda: format_code("to_array_1d({})", "{}", make_vector()),
            "matrix": lambda: format_code("({} * {}')", "np.outer({}, {})", make_vector(), make_vector()),
            "vectors": lambda: format_code(
                "{{{}}}", "make([{}])", join_code([make_vector() for _ in range(4)], ", ")
            ),
            "long": lambda: format_code("(y * {})", None, self.generate_real(0)),
        }
        return self.choose_production(
            (1, constructors[kind]),
            self.make_option(1, kind, "{}", None),
            self.make_option(kind == "matrix", "matrix", "{}'", "{}.T"),
            self.make_option(kind != "long", kind, "{}[{}]", "take({}, {})", lambda: self.generate_ints(0)),
        )

    def generate_ternary(self, kind, depth):
        self.has_container_ternary |= kind == "vector"
        parts = [self.generate_expression(kind, depth - 1) for _ in range(2)]
        return format_code(
            "({0} ? {1} : {2})", "({1} if {0} else {2})", self.generate_condition(depth - 1), *parts
        )

    def generate_condition(self, depth):
        if depth > 0 and self.rng.random() < 0.25:
            stan, python = self.rng.choice(
                [
                    ("({} && {})", "({} and {})"),
                    ("({} || {})", "({} or {})"),
                    ("(!{} && {})", "(not {} and {})"),
                ]
            )
            return format_code(
                stan, python, self.generate_condition(depth), self.generate_condition(depth - 1)
            )
        if self.rng.random() < self.real_condition_rate:
            left = self.generate_real(depth) if self.rng.random() < 0.6 else self.generate_parameter()
            parts = left, self.generate_constant()
            stan, python = self.rng.choice(
                [("({0} < {1})", "less({0}, {1})"), ("({0} >= {1})", "less({1}, {0})")]
            )
            return format_code(stan, python, *parts)
        operator = self.rng.choice(["<", ">", "==", "!=", "<="])
        return format_code("({} {} {})", None, self.generate_int(depth), operator, self.rng.randint(1, 3))

    # Statements

    def generate_value(self, kind):
        value = self.generate_expression(kind, self.rng.choice([0, 1, 1, 2]))
        return format_code("{} % 7", None, value) if kind == "int" and " " in value.stan else value

    def generate_declaration(self):
        kinds = ["real"] * 4 + ["int", "index"] * 3 + ["vector"] * 4 + ["sized"] * 2 * self.size_weight
        kind, name = self.rng.choice([*kinds, *list(DECLARED_TYPES)[:-1]]), self.make_name("v")
        if kind == "sized":
            parts = name, self.generate_index(), self.generate_real(1)
            code = format_code("vector[{1}] {0} = rep_vector({2}, {1});", "{0} = make([{2}] * ({1}))", *parts)
        elif kind in ("vector", "reals", "long") and self.rng.random() < 0.4:
            size, counter = LONG_SIZE if kind == "long" else 4, self.make_name("i")
            with self.enter_scope(Variable(counter, "int", maximum=size)):
                parts = DECLARED_TYPES[kind], name, counter, size, self.generate_value("real")
            stan = "{0} {1};\nfor ({2} in 1:{3}) {1}[{2}] = {4};"
            code = format_code(stan, "{1} = make([{4} for {2} in range(1, {3} + 1)])", *parts)
        else:
            stan = self.rng.choice(["{0} {1} = {2};", "{0} {1} = {2};", "{0} {1};\n{1} = {2};"])
            python = "{1} = copy({2})" if kind in INTEGER_KINDS else "{1} = make({2})"
            parts = [DECLARED_TYPES[kind], name, self.generate_value(kind)]
            if self.rng.random() < 0.15:
                stan = "{0} {1};\nif ({4}) {1} = {2}; else {1} = {3};"
                python = python.replace("{2}", "{2} if {4} else {3}")
                parts += [self.generate_value(kind), self.generate_condition(0)]
            code = format_code(stan, python, *parts)
        self.scope = [*self.scope, Variable(name, kind, writable=True)]
        return code

    def generate_assignment(self):
        def make_assignment(weight, kind, operator="="):
            python = "{0} = make({0} " + operator[0] + " {1})"
            if operator == "=":
                python = "{0} = copy({1})" if kind in INTEGER_KINDS else "{0} = make({1})"
            stan = "{0} " + operator + " {1};"
            return self.make_option(
                weight, kind, stan, python, lambda: self.generate_value(kind), writable=True
            )

        def make_store(weight, kind, value, *indices):
            def make_subscripts():
                return join_code([index() for index in indices], ", ")

            templates = [("{0}[{1}] = {2};", "store({0}, {2}, {1})")] * 2
            if value is make_real:
                templates.append(("{0}[{1}] += {2};", "store({0}, take({0}, {1}) + {2}, {1})"))
            return self.make_option(
                weight, kind, *self.rng.choice(templates), make_subscripts, value, writable=True
            )

        def make_real():
            return self.generate_value("real")

        def make_vector():
            return self.generate_value("vector")

        def make_span():
            return self.generate_range(length)

        def make_constant_index():
            """Stan forbids reading a variable in the index of an assignment to it."""
            return self.rng.choice([1, 2, 3, 4, *(v.name for v in self.scope if v.maximum == 4)])

        def make_matrix_shift():
            stan, python = "{0}[{1}, {2}] = {0}[{3}, {4}];", "store({0}, take({0}, {3}, {4}), {1}, {2})"
            return self.make_option(
                1, "matrix", stan, python, make_span, make_span, make_span, make_span, writable=True
            )

        def make_shift(weight, kind):
            stan, python = "{0}[{1}] = {0}[{2}];", "store({0}, take({0}, {2}), {1})"
            return self.make_option(weight, kind, stan, python, make_span, make_span, writable=True)

        index, length = self.generate_index, self.rng.randint(1, 3)
        return self.choose_production(
            *(make_assignment(1, kind) for kind in ("ints", "reals", "matrix", "vectors")),
            *(make_assignment(3, kind) for kind in ("int", "index", "real", "vector")),
            make_assignment(5, "real", "+="),
            make_assignment(1, "real", "*="),
            make_assignment(1, "vector", "-="),
            self.make_option(3, "int", "{0} = ({0} + 1) % 7;", "{0} = ({0} + 1) % 7", writable=True),
            self.make_option(3, "index", "if ({0} < 4) {0} += 1;", "if {0} < 4: {0} += 1", writable=True),
            self.make_option(1, "index", "{0} = 5 - {0};", "{0} = 5 - {0}", writable=True),
            self.make_option(2, "vector", "{0} = {0}[p];", "{0} = take({0}, p)", writable=True),
            self.make_option(1, "vector", "{0}[p] = {0};", "store({0}, {0}, p)", writable=True),
            self.make_option(1, "vector", "{0}[2:] = {0}[:3];", "{0}[1:] = copy({0}[:3])", writable=True),
            self.make_option(2, "matrix", "{0} = {0}';", "{0} = make({0}.T)", writable=True),
            self.make_option(1, "matrix", "{0}[2] = {0}[:, 3]';", "{0}[1] = copy({0}[:, 2])", writable=True),
            self.make_option(
                1,
                "vectors",
                "{0}[{1}][{2}] = {3};",
                "store({0}, {3}, {1}, {2})",
                index,
                index,
                make_real,
                writable=True,
            ),
            make_store(3, "vector", make_real, index),
            make_store(1, "reals", make_real, index),
            make_store(2, "long", make_real, lambda: index(LONG_SIZE)),
            make_store(2, "sized", make_real, lambda: 1),
            make_store(2, "ints", index, make_constant_index),
            make_store(1, "matrix", make_real, index, index),
            make_store(1, "vectors", make_real, index, index),
            make_store(1, "vectors", make_vector, index),
            make_store(1, "matrix", make_vector, lambda: Code(":", "span(1, 4)"), index),
            make_store(1, "matrix", lambda: format_code("({})'", "{}", make_vector()), index),
            make_store(2, "vector", lambda: self.generate_slice(length), make_span),
            make_store(1, "vector", make_vector, lambda: self.generate_ints(0)),
            *(make_shift(1, kind) for kind in ("vector", "reals", "vectors")),
            self.make_option(1, "ints", "{0}[2:4] = {0}[1:3];", "{0}[1:] = copy({0}[:3])", writable=True),
            make_matrix_shift(),
        )

    def generate_target_statement(self):
        functions = [f for f in self.functions if f.name.endswith("_lp")]

        def call():
            function = self.rng.choice(functions)
            first_argument = Code("tanh(target())", "np.tanh(target())") if self.rng.random() < 0.2 else None
            code = self.generate_call(function, 1, first_argument)
            if function.return_kind == "void":
                return format_code("{};", "{}", code)
            return format_code("{} = {};", "{} = {}", self.pick_variable("real", writable=True), code)

        def make_density(stan, python):
            return lambda: format_code(stan, python, self.generate_real(0), self.generate_real(1))

        return self.choose_production(
            (4, lambda: format_code("target += {};", "increment({})", self.generate_value("real"))),
            (1, lambda: format_code("target += {};", "increment({})", self.generate_value("vector"))),
            (2, make_density("target += normal_lpdf({} | {}, 2);", "increment(normal({}, {}, 2))")),
            (2 * (not self.return_kind), make_density(*SAMPLING_STATEMENT)),
            self.make_option(0.3, "real", "{} = tanh(target());", "{} = np.tanh(target())", writable=True),
            (6 * bool(functions) * (self.call_count < 4), call),
        )

    def generate_return(self):
        if self.return_kind == "void":
            return Code("return;", "return")
        return format_code("return {};", "return copy({})", self.generate_value(self.return_kind))

    def generate_jump(self):
        return self.choose_production(
            (2 * bool(self.loop_depth), lambda: Code("break;", "break")),
            (2 * bool(self.loop_depth), lambda: Code("continue;", "continue")),
            (3 * bool(self.return_kind), self.generate_return),
        )

    @property
    def can_jump(self):
        return bool(self.loop_depth or self.return_kind)

    def generate_body(self, depth, *variables, iterations=None):
        with self.enter_scope(*variables, iterations=iterations):
            statements = [self.generate_statement(depth - 1) for _ in range(self.rng.randint(1, 3))]
            statements += self.accumulate_locals()
            if self.can_jump and self.rng.random() < 0.06 * self.jump_weight:
                statements.append(self.generate_jump())
            return join_code(statements)

    def accumulate_locals(self):
        """Make the newest variable affect the result."""
        variable = self.scope[-1]
        if not variable.writable or self.rng.random() < 0.4:
            return []
        return [self.accumulate_variable(variable, self.list_variables("real", writable=True)[0].name)]

    def accumulate_variable(self, variable, accumulator):
        """Unequal weights make the sum depend on the order of the elements."""
        stan, python = {
            "int": ("0.1 * {1}", None),
            "index": ("u[{1}]", "u[{1} - 1]"),
            "real": ("sin({1})", "np.sin({1})"),
            "vector": ("sin(dot_product({1}, u))", "np.sin({1} @ u)"),
            "ints": (
                "0.1 * {1}[1] + 0.2 * {1}[2] - 0.3 * {1}[4]",
                "0.1 * {1}[0] + 0.2 * {1}[1] - 0.3 * {1}[3]",
            ),
            "reals": ("sin(dot_product(to_vector({1}), u))", "np.sin({1} @ u)"),
            "matrix": ("sin(sum({1} .* D))", "np.sin(np.sum({1} * D))"),
            "vectors": ("sin(dot_product({1}[2] - {1}[4], u))", "np.sin(({1}[1] - {1}[3]) @ u)"),
            "long": ("sin(dot_product({1}, y))", "np.sin({1} @ y)"),
            "sized": ("sin(sum({1}))", "np.sin(np.sum({1}))"),
        }[variable.kind]
        return format_code(
            f"{{0}} += {stan};", f"{{0}} = {{0}} + {python or stan}", accumulator, variable.name
        )

    def generate_if(self, depth):
        code = nest_code(
            format_code("if ({})", "if {}", self.generate_condition(1)), self.generate_body(depth)
        )
        if self.rng.random() < 0.2:
            header = format_code("else if ({})", "elif {}", self.generate_condition(0))
            code = join_code([code, nest_code(header, self.generate_body(depth))])
        if self.rng.random() < 0.4:
            code = join_code([code, nest_code(Code("else", "else"), self.generate_body(depth))])
        return code

    def generate_for(self, depth):
        name = self.make_name("i")
        is_long = self.iteration_count == 1 and not self.return_kind and self.rng.random() < 0.3
        maximum = LONG_SIZE if is_long else 4
        lower = self.generate_index() if self.rng.random() < 0.25 else 1
        upper = self.generate_index() if self.rng.random() < 0.35 and not is_long else maximum
        header = format_code(*FOR_HEADER, name, lower, upper)
        body = self.generate_body(depth, Variable(name, "int", maximum=maximum), iterations=maximum)
        return nest_code(header, body)

    def generate_elementwise_loop(self):
        """A loop that stanc may vectorise. Its statements often read elements that other iterations write."""
        kind, size = self.rng.choice([("vector", 4), ("vector", 4), ("long", LONG_SIZE)])
        name, is_offset = self.make_name("i"), self.rng.random() < 0.4
        indices = [name] * 5 + [f"{name} - 1"] * is_offset + ["2"] + [f"p[{name}]"] * (size == 4)

        def index():
            text = self.rng.choice(indices)
            return Code(text, text.replace(f"p[{name}]", f"take(p, {name})"))

        def make_term():
            return self.choose_production(
                self.make_option(6, kind, "{}[{}]", "take({}, {})", index),
                self.make_option(size == 4, "matrix", "{}[{}, {}]", "take({}, {}, {})", index, index),
                self.make_option(size == 4, "reals", "{}[{}]", "take({}, {})", index),
                self.make_option(2, "real", "{}", None),
                self.make_option(0.3, kind, "mean({})", "np.mean({})"),
                (0.3, lambda: format_code("(0.1 * {})", None, name)),
                (
                    2,
                    lambda: format_code("({} {} {})", None, make_term(), self.rng.choice("+-*"), make_term()),
                ),
                (1, lambda: format_code("sin({})", "np.sin({})", make_term())),
            )

        def make_target_option(weight, stan, python):
            return weight * self.has_target, lambda: format_code(stan, python, make_term(), make_term())

        def declare():
            code = format_code("real {} = {};", "{} = {}", local := self.make_name("v"), make_term())
            self.scope = [*self.scope, Variable(local, "real")]
            return code

        def statement():
            increment = "store({0}, take({0}, {1}) + {2}, {1})"
            return self.choose_production(
                self.make_option(
                    4, kind, "{}[{}] = {};", "store({0}, {2}, {1})", index, make_term, writable=True
                ),
                *(
                    self.make_option(
                        2 * (size == 4),
                        nested,
                        "{}[{}, {}] = {};",
                        "store({0}, {3}, {1}, {2})",
                        index,
                        index,
                        make_term,
                        writable=True,
                    )
                    for nested in ("matrix", "vectors")
                ),
                self.make_option(
                    2 * (size == 4),
                    "reals",
                    "{}[{}] = {};",
                    "store({0}, {2}, {1})",
                    index,
                    make_term,
                    writable=True,
                ),
                self.make_option(3, kind, "{}[{}] += {};", increment, index, make_term, writable=True),
                self.make_option(1, "real", "{0} += {1};", "{0} = make({0} + {1})", make_term, writable=True),
                make_target_option(3, "target += normal_lpdf({} | {}, 2);", "increment(normal({}, {}, 2))"),
                make_target_option(2 * (not self.return_kind), *SAMPLING_STATEMENT),
                make_target_option(1, "target += {} * {};", "increment({} * {})"),
                (0.7, declare),
                (0.7, lambda: self.generate_statement(0)),
            )

        lower = (
            1 + is_offset if self.rng.random() < 0.8 else format_code("1 + {}", None, self.generate_index())
        )
        upper = size if self.rng.random() < 0.8 else self.generate_index()
        with self.enter_scope(Variable(name, "int", maximum=size), iterations=size):
            body = join_code([statement() for _ in range(self.rng.choice([1, 1, 2, 3]))])
        return nest_code(format_code(*FOR_HEADER, name, lower, upper), body)

    def generate_carried_size_loop(self, depth):
        """A size that passes through several variables, so that it changes only after some iterations."""
        first, second, third, name = (self.make_name("k") for _ in range(4))
        counters = [Variable(counter, "index") for counter in (first, second, third)]
        with self.enter_scope(*counters, Variable(name, "int", maximum=LONG_SIZE), iterations=LONG_SIZE):
            accumulator, value = self.list_variables("real", writable=True)[0].name, self.generate_real(0)
            stan = self.rng.choice(
                [
                    "vector[{1}] {3} = rep_vector(sin({2}), {1}); {0} += sum({3});",
                    "{0} += sum(rep_vector(sin({2}), {1}));",
                    "{0} += sin({2}) * rows(u[1:{1}]);",
                ]
            )
            use = format_code(
                stan, "{0} = {0} + np.sin({2}) * {1}", accumulator, first, value, self.make_name("v")
            )
            use = nest_code(format_code("if ({})", "if {}", self.generate_condition(0)), use)
            step = format_code(
                "{0} = {1}; {1} = {2}; if ({2} < 4) {2} += 1;",
                "{0}, {1}, {2} = {1}, {2}, min({2} + 1, 4)",
                first,
                second,
                third,
            )
            body = join_code([use, step, self.generate_statement(depth - 1)])
        loop = nest_code(format_code(*FOR_HEADER, name, 1, self.rng.choice([5, LONG_SIZE])), body)
        return join_code(
            [format_code("int {0} = 1, {1} = 1, {2} = 1;", "{0} = {1} = {2} = 1", first, second, third), loop]
        )

    def generate_foreach(self, depth):
        """The container is read-only in the body, where Stan leaves the effect of an assignment undefined."""
        kind, element_kind = self.rng.choice([("vector", "real"), ("ints", "int")])
        container, name = self.pick_variable(kind), self.make_name("e")
        with self.enter_scope():
            self.scope = [Variable(v.name, v.kind) if v.name == container else v for v in self.scope]
            body = self.generate_body(depth, Variable(name, element_kind), iterations=4)
        return nest_code(format_code("for ({} in {})", "for {} in {}", name, container), body)

    def generate_while(self, depth):
        name, limit = self.make_name("c"), self.generate_index()
        start, step = format_code("int {} = 0;", "{} = 0", name), format_code("{0} += 1;", "{0} += 1", name)
        counter, form = Variable(name, "int", maximum=4), self.rng.randrange(4)
        if form == 0:
            header = Code("while (1)", "while True")
            step = join_code([format_code("if ({} >= {}) break;", "if {} >= {}: break", name, limit), step])
        elif form == 1:
            stan, python = "while ({} < {} && {})", "while {} < {} and {}"
            header = format_code(stan, python, name, limit, self.generate_condition(1))
        elif form == 2 and self.real_condition_rate:
            start = format_code("real {} = sin({});", "{} = np.sin({})", name, self.generate_real(0))
            header, counter = (
                format_code("while ({} < 1.7)", "while less({}, 1.7)", name),
                Variable(name, "real"),
            )
        else:
            header = format_code("while ({} < {})", "while {} < {}", name, limit)
        body = self.generate_body(depth, counter, iterations=4)
        return join_code([start, nest_code(header, join_code([step, body]))])

    def generate_statement(self, depth):
        def add_guard(statement):
            return nest_code(format_code("if ({})", "if {}", self.generate_condition(1)), statement)

        can_nest = depth > 0
        can_loop = can_nest and self.iteration_count <= LONG_SIZE
        return self.choose_production(
            (6, self.generate_assignment),
            (2.5, self.generate_declaration),
            (3 * self.has_target, self.generate_target_statement),
            (self.jump_weight * self.can_jump, lambda: add_guard(self.generate_jump())),
            (0.03, lambda: add_guard(Code('reject("rejected");', "reject()"))),
            (4 * can_nest, lambda: self.generate_if(depth)),
            (4 * can_loop, lambda: self.generate_for(depth)),
            (0.7 * can_loop, lambda: self.generate_foreach(depth)),
            (
                self.size_weight / 3 * (can_nest and self.iteration_count <= 4),
                lambda: self.generate_carried_size_loop(depth),
            ),
            (3 * (can_nest and self.iteration_count <= 4), self.generate_elementwise_loop),
            (2 * can_loop, lambda: self.generate_while(depth)),
        )

    def generate_statements(self, accumulator):
        """The body of a block or function: locals, control flow, then a checksum of the locals."""
        first_local, self.call_count = len(self.scope), 0
        statements = [self.generate_declaration() for _ in range(self.rng.randint(1, 4))]
        statements += [self.generate_statement(self.rng.randint(1, 3)) for _ in range(self.rng.randint(1, 3))]
        for function in self.functions[-1:] if not self.return_kind else ():
            statements += self.generate_call_statements(function)
        return statements + [self.accumulate_variable(v, accumulator) for v in self.scope[first_local:]]

    def generate_call_statements(self, function):
        if function.name.endswith("_lp") and not self.has_target:
            return []
        call, name = self.generate_call(function, 0), self.make_name("v")
        if function.return_kind == "void":
            return [format_code("{};", "{}", call)]
        self.scope = [*self.scope, Variable(name, function.return_kind)]
        return [format_code("{0} {1} = {2};", "{1} = {2}", DECLARED_TYPES[function.return_kind], name, call)]

    def generate_function(self, allows_target):
        self.has_target = allows_target and self.rng.random() < 0.4
        kinds = ["real", "void"] if self.has_target else ["real", "real", "int", "index", "vector"]
        self.return_kind = self.rng.choice(kinds)
        name = self.make_name(f"f{self.seed}_") + "_lp" * self.has_target
        argument_kinds = "real", "index", self.rng.choice(["vector", "vector", "reals", "ints", "matrix"])
        arguments = [Variable(argument, kind) for argument, kind in zip("abc", argument_kinds, strict=True)]
        # Functions cannot read the data block, so its containers are passed on under the same names.
        shared = [Variable(variable, DATA[variable]) for variable in "upDy"]
        with self.enter_scope():
            self.scope = [*shared, *arguments, Variable("total", "real", writable=True)]
            statements = [Code("real total = 0.5;", "total = 0.5"), *self.generate_statements("total")]
            if self.return_kind == "real":
                statements.append(
                    format_code("return sin(total) + {};", "return np.sin(total) + {}", arguments[0].name)
                )
            elif self.return_kind == "vector" and self.rng.random() < 0.6:
                statements.append(
                    format_code(
                        "return sin(total) * {};", "return np.sin(total) * {}", self.generate_vector(0)
                    )
                )
            elif self.return_kind == "void":
                statements.append(Code("target += sin(total);", "increment(np.sin(total))"))
            else:
                statements.append(self.generate_return())
        declared = [
            Code(f"{UNSIZED_TYPES.get(v.kind, v.kind)} {v.name}", v.name) for v in (*arguments, *shared)
        ]
        return_type = UNSIZED_TYPES.get(self.return_kind, self.return_kind)
        header = format_code("{0} {1}({2})", "def {1}({2})", return_type, name, join_code(declared, ", "))
        if self.return_kind == "real" and not self.has_target and self.rng.random() < 0.15:
            recursion = format_code(
                "{}(sin(a), b - 1, c, u, p, D, y)", "{}(np.sin(a), b - 1, c, u, p, D, y)", name
            )
            statements.insert(
                1, format_code("if (b > 2) return a * {};", "if b > 2: return a * {}", recursion)
            )
        self.functions.append(Function(name, self.return_kind, (*argument_kinds, *"upDy")))
        return nest_code(header, join_code(statements))

    def generate_program(self):
        active_blocks = {self.rng.choices(BLOCKS, [1, 2, 5, 2])[0] for _ in range(self.rng.choice([1, 1, 2]))}
        function_count = self.rng.choice([0, 0, 1, 1, 2])
        functions = [self.generate_function("model" in active_blocks) for _ in range(function_count)]
        self.return_kind, blocks = None, {}
        self.scope = [Variable(name, kind) for name, kind in DATA.items()]
        for block in BLOCKS:
            self.has_target, outputs = block == "model", OUTPUTS[block]
            if block == "transformed parameters":
                self.scope += [Variable(name, kind) for name, kind in PARAMETERS.items()]
            with self.enter_scope(*(Variable(name, kind, writable=True) for name, kind in outputs.items())):
                statements = self.generate_statements(next(iter(outputs))) if block in active_blocks else []
            blocks[block] = join_code(statements)
            if block in active_blocks and block != "model":
                self.scope = [*(Variable(name, kind) for name, kind in outputs.items()), *self.scope]
        return RandomProgram(self.seed, join_code(functions), blocks, self.has_container_ternary)


def generate_program(seed):
    return Generator(seed).generate_program()


def render_stan(*programs):
    """The Stan text of one program, or of several that the data variable `seed` selects between."""

    def declare(variables):
        return " ".join(f"{DECLARED_TYPES[kind]} {name};" for name, kind in variables.items())

    def render_block(block):
        lines = [f"{DECLARED_TYPES[k]} {name} = {INITIAL_VALUES[k]};" for name, k in OUTPUTS[block].items()]
        for program in programs:
            condition = f"if (seed == {program.seed}) " if len(programs) > 1 else ""
            if block == "model" and len(programs) == 1:
                lines.append(program.blocks[block].stan)
            elif program.blocks[block].stan:
                lines.append(f"{condition}{{\n{indent(program.blocks[block].stan, '  ')}\n}}")
        if block == "model":
            lines.append("target += total + x * td_real + sin(tp_real) + dot_product(tp_vector, td_vector);")
        return f"{block} {{\n" + "\n".join(lines) + "\n}"

    functions = "\n".join(program.functions.stan for program in programs)
    return "\n".join(
        [
            f"functions {{\n{functions}\n}}" if functions else "",
            f"data {{ int seed; {declare(DATA)} }}",
            render_block(BLOCKS[0]),
            f"parameters {{ {declare(PARAMETERS)} }}",
            *map(render_block, BLOCKS[1:]),
        ]
    )
