"""Two engines that run Stan, behind one protocol. Each is imported on first use."""

from bbstan.engines.protocol import Engine
from bbstan.errors import ArgumentError


def get_engine(name: str) -> Engine:
    if name == "embedded":
        from bbstan.engines.embedded.engine import EmbeddedEngine

        return EmbeddedEngine()
    if name == "cmdstan":
        from bbstan.engines.cmdstan.program import CmdStanEngine

        return CmdStanEngine()
    raise ArgumentError(f"There is no engine named {name!r}. Choose 'embedded' or 'cmdstan'.")
