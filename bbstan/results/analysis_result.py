"""The printing that the analyses of a fit share: a heading, the warnings, a conclusion, tables, and the notes."""

from abc import ABC, abstractmethod
from html import escape

from bbstan.results.diagnostics import DiagnosedResult
from bbstan.results.printing import PrintedTable


class AnalysisResult(DiagnosedResult, ABC):
    """The result of an analysis of a fit. It prints its warnings before any number."""

    @property
    @abstractmethod
    def heading(self) -> str: ...

    @abstractmethod
    def _build_body(self) -> list[str | PrintedTable]:
        """Return the paragraphs and tables that are printed between the warnings and the other notes."""

    def _list_parts(self) -> list[str | PrintedTable]:
        records = self.diagnostic_records
        return [
            *(f"Warning: {record}" for record in records if record.is_problem),
            *self._build_body(),
            *(str(record) for record in records if not record.is_problem),
        ]

    def __repr__(self) -> str:
        return "\n".join([self.heading, *map(str, self._list_parts())])

    def _repr_html_(self) -> str:
        parts = (
            f"<p>{escape(part)}</p>" if isinstance(part, str) else part._repr_html_()
            for part in self._list_parts()
            if part
        )
        return f"<p><b>{escape(self.heading)}</b></p>{''.join(parts)}"
