"""Weight schemes in the saved schema. Random weights are saved as their design and seed."""

from typing import Any

from bbstan.model.weighted.design import Design, Units
from bbstan.model.weighted.weights import GivenWeights, RandomWeights, WeightScheme


def encode_weights(scheme: WeightScheme) -> dict[str, Any]:
    if isinstance(scheme, GivenWeights):
        return {"values": scheme.values}
    design, units = scheme.design, scheme.design.expanded
    return {
        "distribution": scheme.kind,
        "seed": scheme.seed,
        "design": {
            "counts": design.counts,
            "strata": design.strata,
            "clusters": design.clusters,
            "block": design.block,
            "expanded_units": (
                None
                if units is None
                else {"counts": units.counts, "samples": units.samples, "rows": units.rows}
            ),
        },
    }


def decode_weights(record: dict[str, Any]) -> WeightScheme:
    return GivenWeights(values=record["values"]) if "values" in record else decode_random_weights(record)


def decode_random_weights(record: dict[str, Any]) -> RandomWeights:
    design, units = record["design"], record["design"]["expanded_units"]
    if units is not None:
        units = Units(counts=units["counts"], samples=units["samples"], rows=units["rows"])
    return RandomWeights(
        kind=record["distribution"],
        seed=record["seed"],
        design=Design(
            counts=design["counts"],
            strata=design["strata"],
            clusters=design["clusters"],
            block=design["block"],
            expanded=units,
        ),
    )
