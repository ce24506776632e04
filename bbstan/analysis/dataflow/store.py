"""The abstract store: what each variable may hold at one point of the program."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from bbstan.analysis.dataflow.values import AbstractValue, Selection, join_values
from bbstan.frontend.ast import Symbol


class Region(NamedTuple):
    """The elements of a variable that an assignment has written once its loops have finished."""

    ranges: tuple[str, ...] | None
    """The canonical text of each subscript's range, such as `1:N`. None if it is not known."""
    starts_with_literal: bool = False
    """True for a region such as `x[1]`."""


WHOLE_VARIABLE, UNKNOWN_REGION = Region(()), Region(None)
Regions = Mapping[Region, AbstractValue]


@dataclass(frozen=True)
class AbstractStore:
    """Each variable's value, region by region.

    An assignment replaces the value of a known region (a strong update). So a work array that every iteration
    overwrites is seen to carry nothing from one row to the next. It only adds to `UNKNOWN_REGION`.
    """

    regions: Mapping[Symbol, Regions] = field(default_factory=dict)

    def read_variable(self, symbol: Symbol) -> AbstractValue:
        regions = self.regions.get(symbol, {})
        if len(regions) == 1:
            return next(iter(regions.values()))
        joined = join_values(regions.values())
        # `x[1] = y[1]` does not align the rest of x with y.
        others = [value for region, value in regions.items() if not region.starts_with_literal]
        others = [value for value in others if value.reads or value.parameters]
        if not others or len(others) == len(regions):
            return joined
        aligned = {(ref.name, ref.axis) for value in others for ref in value.reads | value.variates}
        return joined.map_refs(
            lambda ref: ref if ref.axis < 0 or (ref.name, ref.axis) in aligned else ref.drop_alignment()
        )

    def write_variable(
        self, symbol: Symbol, value: AbstractValue, region: Region = WHOLE_VARIABLE
    ) -> "AbstractStore":
        regions = {} if region == WHOLE_VARIABLE else self.regions.get(symbol, {})
        if region == UNKNOWN_REGION and region in regions:
            value = join_values([regions[region], value])
        return AbstractStore({**self.regions, symbol: {**regions, region: value}})

    def remove_variables(self, symbols: Collection[Symbol]) -> "AbstractStore":
        return AbstractStore(
            {symbol: regions for symbol, regions in self.regions.items() if symbol not in symbols}
        )

    def join_with(self, other: "AbstractStore", overwrites_regions: bool = False) -> "AbstractStore":
        """Allow for another path. With `overwrites_regions`, this store's partial regions replace the other's."""

        def join_regions(regions: Regions, other_regions: Regions) -> Regions:
            if regions is other_regions:
                return regions
            joined = dict(regions)
            for region, value in other_regions.items():
                if region not in regions:
                    joined[region] = value
                elif regions[region] != value and (region == WHOLE_VARIABLE or not overwrites_regions):
                    joined[region] = join_values([regions[region], value])
            return joined

        return AbstractStore(
            {
                symbol: join_regions(regions, other.regions.get(symbol, regions))
                for symbol, regions in self.regions.items()
            }
        )

    def invalidate_selections(
        self, is_stale: Callable[[Selection], bool], exempt: Symbol | None
    ) -> "AbstractStore":
        """Drop the alignment that stale selections gave, in every variable but `exempt`."""

        def has_stale_selection(value: AbstractValue) -> bool:
            refs = (*value.reads, *value.variates, value.counted_rows)
            return any(is_stale(selection) for ref in refs if ref for selection in ref.path)

        changes = {
            symbol: {region: value.invalidate_selections(is_stale) for region, value in regions.items()}
            for symbol, regions in self.regions.items()
            if symbol is not exempt and any(map(has_stale_selection, regions.values()))
        }
        return AbstractStore({**self.regions, **changes})

    def mark_summaries(self, entry_store: "AbstractStore") -> "AbstractStore":
        """After a loop, mark each scalar that accumulated only data as a summary."""
        changes = {
            symbol: {WHOLE_VARIABLE: regions[WHOLE_VARIABLE].as_summary()}
            for symbol, regions in self.regions.items()
            if symbol.type.is_scalar
            and WHOLE_VARIABLE in regions
            and regions != entry_store.regions.get(symbol)
        }
        return AbstractStore({**self.regions, **changes})
