"""The basins and the importance sample of a multimodal result, in the saved schema."""

from typing import Any

from bbstan.inference.multimodal.importance.basins import Basins
from bbstan.inference.multimodal.importance.proposal import ModeProposal, Proposal
from bbstan.inference.multimodal.importance.sample import WeightedPoints
from bbstan.numerics.mixture import Mixture, StudentT
from bbstan.numerics.optimization import Mode


def encode_importance_sample(sample: WeightedPoints | None) -> dict[str, Any] | None:
    if sample is None:
        return None
    return {"points": sample.points, "weights": sample.weights, "strata": sample.strata}


def decode_importance_sample(record: dict[str, Any] | None) -> WeightedPoints | None:
    if record is None:
        return None
    return WeightedPoints(points=record["points"], weights=record["weights"], strata=record["strata"])


def encode_basins(basins: Basins) -> dict[str, Any]:
    return {
        "modes": [
            {"point": mode.point, "log_density": mode.log_density, "scale": mode.scale}
            for mode in basins.modes
        ],
        "proposal": {
            "mode_proposals": list(map(_encode_mode_proposal, basins.proposal.mode_proposals)),
            "shares": basins.proposal.shares,
        },
    }


def decode_basins(record: dict[str, Any]) -> Basins:
    return Basins(
        modes=[
            Mode(point=mode["point"], log_density=mode["log_density"], scale=mode["scale"])
            for mode in record["modes"]
        ],
        proposal=Proposal(
            mode_proposals=list(map(_decode_mode_proposal, record["proposal"]["mode_proposals"])),
            shares=record["proposal"]["shares"],
        ),
    )


def _encode_mode_proposal(proposal: ModeProposal) -> dict[str, Any]:
    return {
        "mixture": {
            "components": list(map(_encode_component, proposal.mixture.components)),
            "shares": proposal.mixture.shares,
        },
        "single_component": _encode_component(proposal.single_fit),
        "initial_components": list(map(_encode_component, proposal.initial_components)),
    }


def _decode_mode_proposal(record: dict[str, Any]) -> ModeProposal:
    return ModeProposal(
        mixture=Mixture(
            components=list(map(_decode_component, record["mixture"]["components"])),
            shares=record["mixture"]["shares"],
        ),
        single_fit=_decode_component(record["single_component"]),
        initial_components=list(map(_decode_component, record["initial_components"])),
    )


def _encode_component(component: StudentT) -> dict[str, Any]:
    return {"location": component.centre, "scale": component.scale, "df": component.df}


def _decode_component(record: dict[str, Any]) -> StudentT:
    return StudentT(centre=record["location"], scale=record["scale"], df=record["df"])
