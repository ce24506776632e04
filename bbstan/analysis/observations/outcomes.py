"""The observed variables, and the tables that their rows form."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from bbstan.analysis.dataflow.frames import DataFlow
from bbstan.analysis.dataflow.values import RowRef
from bbstan.analysis.refusals import DEFAULT_ADVICE, JointTermError, UnequalTablesError, create_refusal
from bbstan.analysis.terms.term import Term
from bbstan.errors import AmbiguousObservationError, WeightingError


@dataclass(frozen=True)
class ObservationSpec:
    """The options that say what an observation is. `ObservationOptions` documents and validates them."""

    outcomes: tuple[str, ...] = ()
    paired: bool | None = None
    unit: str | None = None
    refuses_ambiguity: bool = True
    """If False, an ambiguous program keeps its rows whole, and outcomes of one size share their rows."""


class Outcomes:
    """The observed variables of one program.

    A table is a set of variables whose rows correspond. It is identified by the key of its size, such as `N`.
    """

    def __init__(self, flow: DataFlow, terms: Sequence[Term], spec: ObservationSpec) -> None:
        self.flow, self.sizes, self.terms, self.spec = flow, flow.sizes, terms, spec
        self.user_named = frozenset(spec.outcomes)
        variates = [(ref, term) for term in terms for ref in term.value.variates | term.enclosing_variates]
        self.variate_names = {ref.name for ref, _ in variates}
        """The data that are the variate of some density or cdf."""
        first_terms = self._find_outcomes(variates)
        self.names = set(first_terms)
        self.tables = {self.sizes.keys[name]: self.sizes.keys[name] for name in self.sort_names(self.names)}
        """For the key of each size that counts rows, the table whose rows it counts."""
        if len(self.tables) > 1:
            self._merge_tables(list(self.tables), first_terms)

    def get_table(self, name: str) -> str | None:
        """Return the table that a container belongs to, or whose rows an integer counts."""
        return self.tables.get(self.sizes.keys.get(name, ""))

    def get_table_outcomes(self, table: str | None) -> tuple[str, ...]:
        return self.sort_names(name for name in self.names if self.get_table(name) == table)

    def select_table_terms(self, table: str, terms: Sequence[Term]) -> list[Term]:
        return [term for term in terms if term.rows and self.get_table(term.rows.name) == table]

    def find_row_variables(self, term: Term) -> set[str]:
        """Return the variables of a term's own table that it reads row by row."""
        table = self.get_table(term.rows.name) if term.rows else None
        refs = term.reads | term.value.variates | term.enclosing_variates
        return {ref.name for ref in refs if ref.is_aligned and self.get_table(ref.name) == table}

    def sort_names(self, names: Iterable[str]) -> tuple[str, ...]:
        """Return these variables in the order of their declarations."""
        names = set(names)
        return tuple(name for name in self.sizes.symbols if name in names)

    def add_outcome(self, name: str) -> None:
        key = self.sizes.keys[name]
        self.tables.setdefault(key, key)
        self.names.add(name)

    @property
    def ordered_tables(self) -> list[str]:
        """In the order in which their outcomes are declared. Tables that only an integer counts come last."""
        tables = [
            self.get_table(name) for name in self.sort_names(self.names) if self.sizes.symbols[name].type.rank
        ]
        return list(dict.fromkeys([*filter(None, tables), *self.tables.values()]))

    def create_refusal(self, term: Term, cause: str, advice: str = DEFAULT_ADVICE) -> WeightingError:
        return create_refusal(self.flow.program, term.site.statement, cause, advice)

    def create_joint_term_error(self, term: Term, cause: str, advice: str = DEFAULT_ADVICE) -> WeightingError:
        return create_refusal(self.flow.program, term.site.statement, cause, advice, JointTermError)

    def create_ambiguity_error(self, term: Term, cause: str, advice: str) -> WeightingError:
        return create_refusal(
            self.flow.program, term.site.statement, cause, advice, AmbiguousObservationError
        )

    def _find_outcomes(self, variates: list[tuple[RowRef, Term]]) -> dict[str, Term]:
        """Return each outcome, with the first term that shows it to be one."""
        if self.user_named:
            reads = [
                (ref, term) for term in self.terms for ref in term.reads if ref.name not in self.variate_names
            ]
            evidence = [(ref, term) for ref, term in variates + reads if ref.name in self.user_named]
        else:
            evidence = [(ref, term) for ref, term in variates if ref.role == "data"]
            evidence = evidence or [
                (ref, term) for ref, term in variates if ref.role == "cdf" and not term.is_negative
            ]
            if not evidence:
                # No density has plain data as its variate, so any data that a term reads may be the outcome.
                reads = [
                    (ref, term) for term in self.terms if not term.value.has_prior for ref in term.row_reads
                ]
                candidates = variates or reads
                evidence = [
                    (ref, term) for ref, term in candidates if not self._is_lookup(ref, term)
                ] or candidates
        return {ref.name: term for ref, term in reversed(evidence)}

    def _is_lookup(self, ref: RowRef, term: Term) -> bool:
        """Return True for a lookup table, as `scale` is in `scale[group[n]]` and in `y[n, item] * scale[item]`."""
        if any(symbol.type.rank for selection in ref.path for symbol in selection.symbols):
            return True
        sizes, key = self.sizes, self.sizes.keys[ref.name]
        return any(
            sizes.keys[other.name] != key and key in map(sizes.get_key, sizes.symbols[other.name].shape[1:])
            for other in term.row_reads
        )

    def _merge_tables(self, keys: list[str], first_terms: dict[str, Term]) -> None:
        """For outcomes declared with different sizes: merge their tables, keep them apart, or raise an error."""
        paired, row_counts = self.spec.paired, [self.sizes.try_evaluate_key(key) for key in keys]
        if len(set(row_counts)) == 1 and (common_key := self._find_common_size(keys)):
            self.tables = dict.fromkeys([*keys, common_key], keys[0])
        elif paired and len(set(row_counts)) < len(keys):
            self.tables = {
                key: keys[row_counts.index(count)] for key, count in zip(keys, row_counts, strict=True)
            }
        elif paired or not (
            self.user_named
            or paired is False
            or not self.spec.refuses_ambiguity
            or self._has_separate_row(first_terms)
        ):
            raise self._create_size_error(first_terms, has_equal_counts=len(set(row_counts)) < len(keys))

    def _create_size_error(self, first_terms: dict[str, Term], has_equal_counts: bool) -> WeightingError:
        names = self.sort_names(first_terms)
        keys = [self.sizes.keys[name] for name in names]
        size_texts = (self.flow.program.quote_node(self.sizes.get_expression(key)) for key in keys)
        sizes = ", ".join(f"`{name}` has {text}" for name, text in zip(names, size_texts, strict=True))
        cause = f"cannot tell which rows are the observations: {sizes}."
        advice = "If they are independent samples, give `paired=False` (`--no-paired`). "
        if self.spec.paired:
            cause = (
                f"`paired=True` needs outcomes with the same number of rows, but {sizes}, and these differ."
            )
        elif has_equal_counts:
            advice += "If row n of each describes the same unit, give `paired=True` (`--paired`). "
        advice += (
            "If only some are observed, name them with `outcome=` (`--outcome`). Or write the weights into the "
            "program as a data vector and name it with `weight_variable=` (`--weight-variable`)."
        )
        other_name = next(name for name, key in zip(names, keys, strict=True) if key != keys[0])
        return create_refusal(
            self.flow.program, first_terms[other_name].site.statement, cause, advice, UnequalTablesError
        )

    def _has_separate_row(self, first_terms: dict[str, Term]) -> bool:
        """Return True if one outcome is a further row of the other, as `y_init[K]` is of `y[N, K]`."""
        if len(first_terms) != 2:
            return False
        sizes = self.sizes
        row_name, table_name = sorted(first_terms, key=lambda name: sizes.symbols[name].type.rank)
        row, table = first_terms[row_name].value, first_terms[table_name].value
        has_row_shape = list(map(sizes.get_key, sizes.symbols[table_name].shape[1:])) == [
            sizes.keys[row_name]
        ]
        shares_parameters = len(row.parameters) > 1 and row.parameters <= table.parameters
        return has_row_shape and row.families == table.families and shares_parameters

    def _find_common_size(self, keys: list[str]) -> str | None:
        """Return a key that counts the rows of all these sizes. Equal values alone are no evidence of that."""
        sizes, program = self.sizes, self.flow.program
        for term in self.terms:
            keys_by_position: dict[object, set[str]] = {}
            for ref in term.value.variates:
                keys_by_position.setdefault((ref.axis, ref.path), set()).add(sizes.keys[ref.name])
            if any(aligned_keys >= set(keys) for aligned_keys in keys_by_position.values()):
                return keys[0]
        if self.spec.paired is False:
            return None
        # brms declares a size for each response, and also the table's number of rows, which nothing reads.
        used_names, row_count = program.find_identifiers(), sizes.try_evaluate_key(keys[0])
        unused_names = (item.name for item in program.get_declarations("data") if item.name not in used_names)
        return next(
            (
                name
                for name in unused_names
                if sizes.keys.get(name) == name and sizes.try_evaluate_key(name) == row_count
            ),
            None,
        )
