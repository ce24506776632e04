"""The programs in which a case is run."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

DIRECTORY = Path(__file__).parent
SCALARS, VECTORS, MATRICES = "abc", "uvwx", "AB"
REALS = SCALARS + VECTORS + MATRICES
"""A case's variables. Every element lies between 0.2 and 0.8. `k` holds 0s and 1s, and `m` holds 1s, 2s and 3s."""
SIZES = [f"N{name}" for name in VECTORS + "km"] + [f"{axis}{name}" for name in MATRICES for axis in "RC"]
_FIXED_DATA = (
    f"int N, {', '.join(SIZES)}; array[Nk] int k; array[Nm] int m; "
    "vector[200] padding;"  # enough data for the engine to try stanli's fast mode
)


def find_variables(text: str, names: str = REALS) -> str:
    return "".join(name for name in names if re.search(rf"\b{name}\b", text))


def _declare_variables(names: str, scalars: str = "") -> str:
    def get_type(name: str) -> str:
        if name in SCALARS + scalars:
            return "real"
        return f"vector[N{name}]" if name in VECTORS else f"matrix[R{name}, C{name}]"

    return " ".join(f"{get_type(name)} {name};" for name in names)


def find_functions(text: str) -> str:
    """Return the definitions in functions.stan that `text` needs. Blank lines separate them."""
    definitions = (DIRECTORY / "functions.stan").read_text().split("\n\n")
    definitions_text = ""
    for definition in reversed(definitions):
        stem = re.search(r" (\w+?)(_lpdf|_lpmf|_lcdf|_lccdf)?\(", definition)[1]
        if re.search(rf"\b{stem}(_l\w+)?\b", text + definitions_text):
            definitions_text = f"{definition}\n{definitions_text}"
    return definitions_text


def to_statements(case: str) -> str:
    """A case is an expression, or statements that add to `t` or to the target."""
    return case if case.endswith((";", "}")) and ";" in case else f"t += total({case});"


def build_reference_program(cases: list[str]) -> str:
    switch = "\n".join(f"if (which == {i}) {{ {to_statements(case)} }}" for i, case in enumerate(cases))
    return f"""functions {{ {find_functions(switch)} }} data {{ int which; {_FIXED_DATA} }}
        parameters {{ real z; {_declare_variables(REALS)} }} model {{ real t = 0;\n{switch}\ntarget += t; }}"""


@dataclass(frozen=True)
class Form:
    """One way to write a case. Branches test the parameter `z`."""

    statements: str
    context: str = "model"
    data: str = ""
    """The variables that are data instead of parameters."""
    scalars: str = ""
    """The vectors that are declared as scalars. CmdStan gets a constant vector for each."""
    drops_constants: bool = False
    length: int = 3
    wrong_sizes: tuple[tuple[str, int], ...] = ()
    """Sizes that are overridden, to cause a mismatch."""

    @property
    def parameters(self) -> str:
        return "".join(name for name in find_variables(self.statements) if name not in self.data)

    def build_program(self) -> str:
        body, names = self.statements, find_variables(self.statements)
        function_definition = transformed_data = transformed = model = generated = ""
        if self.context == "function":
            unsized = re.sub(r"\[.*?\]", "", _declare_variables(names, self.scalars)).replace(";", ",")
            function_definition = f"""real case_lp({unsized} data array[] int k, data array[] int m,
                data int N) {{
                real t = 0; {body} return t; }}"""
            model = f"target += case_lp({''.join(f'{name}, ' for name in names)}k, m, N);"
        elif self.context == "transformed data":
            transformed_data, model = f"real t = 0; {{ {body} }}", "target += t;"
        elif self.context == "transformed parameters":
            transformed, model = f"real t = 0; {{ {body} }}", "target += t;"
        elif self.context == "generated quantities":
            generated = f"real t = 0; {{ {body} }}"
        else:
            prefix = {
                "model": "",
                "branch": "if (z > -9)",
                "loop in a branch": "for (once in 1:Nk) if (z > once - 2)",
            }
            model = f"real t = 0; {prefix[self.context]} {{ {body} }} target += t;"
        return f"""functions {{ {find_functions(body)} {function_definition} }}
            data {{ {_FIXED_DATA} {_declare_variables(self.data, self.scalars)} }}
            transformed data {{ {transformed_data} }}
            parameters {{ real z; {_declare_variables(self.parameters, self.scalars)} }}
            transformed parameters {{ {transformed} }} model {{ {model} }} generated quantities {{ {generated} }}"""


def generate_forms(case: str) -> Iterator[Form]:
    plain = Form(to_statements(case))
    names = find_variables(case)
    adds_to_target = re.search(r"~|target|_lup|_lp\b", case)
    for context in ("model", "branch", "loop in a branch", "function"):
        yield replace(plain, context=context)
    yield replace(plain, length=40)
    yield replace(plain, length=40, context="branch")
    if not adds_to_target:
        yield replace(plain, context="transformed parameters")
        yield replace(plain, context="generated quantities")
        yield replace(plain, context="transformed data", data=names)
    # What `_lupdf` drops depends on which arguments are data, and it may be multiplied by a parameter.
    subsets = [] if "_lup" in case else [*names, *(names.replace(name, "") for name in names), names]
    for data in dict.fromkeys(subsets):
        with_data = replace(plain, data=data, drops_constants=bool(adds_to_target))
        yield replace(with_data, length=40)
        yield replace(with_data, context="branch")
    if "discrete_range" not in case:  # CmdStan does not check its sizes, and reads past the end
        yield from _generate_size_mismatches(plain, in_outputs=not adds_to_target)
    if re.fullmatch(r"\w+_(lp[dm]f|lc?cdf)\([^\[]*\)", case) and not find_variables(case, MATRICES + SCALARS):
        yield from _generate_univariate_forms(case)


def _generate_size_mismatches(plain: Form, in_outputs: bool) -> Iterator[Form]:
    containers = find_variables(plain.statements, VECTORS + MATRICES + "km")
    for size in SIZES:
        for length in (1, 2) if size[1] in containers else ():
            yield replace(plain, wrong_sizes=((size, length),))
            if in_outputs and length == 1:
                yield replace(plain, wrong_sizes=((size, length),), context="generated quantities")
                yield replace(plain, wrong_sizes=((size, length),), context="branch")


def _generate_univariate_forms(case: str) -> Iterator[Form]:
    """Looped, written with `~`, and with scalars among the arguments."""
    vectors = find_variables(case, VECTORS)
    outcome = find_variables(case.partition("|")[0], VECTORS)
    arguments = vectors.replace(outcome, "")
    spellings = [(f"t += {case};", False)]
    if density := re.fullmatch(r"(\w+)_lp[dm]f\(([^|]*)\|?(.*)\)", case):
        spellings.append((f"{density[2]} ~ {density[1]}({density[3]});", True))
    for statement, drops in spellings:
        for scalars in dict.fromkeys(["", *arguments, arguments]):
            if not find_variables(case, VECTORS + "km").strip(scalars):
                continue
            looped = re.sub(rf"\b([{''.join(set(VECTORS + 'km') - set(scalars))}])\b", r"\1[n]", statement)
            form = Form(statement, data=outcome, scalars=scalars, drops_constants=drops, length=40)
            yield form
            yield replace(form, statements=f"for (n in 1:N) {looped}")
            yield replace(form, statements=f"for (n in 1:N) {looped}", data="", context="branch", length=3)
