"""Reading, validating and shaping user data for Stan, from Python objects or files."""

from bbstan.data.columns import read_column, read_observations
from bbstan.data.declared import DataVariable, Expression
from bbstan.data.design import Design, parse_designs
from bbstan.data.json_text import parse_settings, serialize_stan_json
from bbstan.data.matching import MatchedData, match_data, prepare_data, replace_data

__all__ = [
    "DataVariable",
    "Design",
    "Expression",
    "MatchedData",
    "match_data",
    "parse_designs",
    "parse_settings",
    "prepare_data",
    "read_column",
    "read_observations",
    "replace_data",
    "serialize_stan_json",
]
