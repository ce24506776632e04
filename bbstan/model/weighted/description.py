"""The text that tells the user what was weighted."""

from bbstan.analysis.program_analysis import ProgramAnalysis
from bbstan.analysis.terms.term import Role
from bbstan.model.weighted.design import Units


def describe_weighting(analysis: ProgramAnalysis, units: Units) -> str:
    outcomes = f" of {', '.join(analysis.outcomes)}" if analysis.outcomes else ""
    samples = f" in {units.samples.max() + 1} independent samples" if units.samples.any() else ""
    lines = [f"Weighted {units.observation_count:,} observations{outcomes}{samples}:"]
    lines += quote_statements(analysis, Role.LIKELIHOOD)
    lines += dict.fromkeys(group.note for group in analysis.groups if group.note)
    if assumed_priors := quote_statements(analysis, Role.ASSUMED_PRIOR):
        lines += ["Taken for prior, so not weighted:", *assumed_priors]
    return "\n".join(lines)


def quote_statements(analysis: ProgramAnalysis, role: Role) -> list[str]:
    """Return an indented line for each statement that has a term of this role, in the program's order."""
    program = analysis.flow.program
    statements = {term.site.statement for term in analysis.terms if term.role is role}
    return [
        f"  {program.locate_node(node)}: {program.quote_node(node)}"
        for node in sorted(statements, key=lambda node: node.span or ())
    ]
