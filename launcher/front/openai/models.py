"""/v1/models and /v1/models/{id}."""

from collections.abc import Mapping

from launcher.front.core.errors import ApiError
from launcher.front.core.service import Service
from launcher.front.openai.replies import Model, ModelList


def list_models(service: Service, _: Mapping[str, str]) -> ModelList:
    names = dict.fromkeys([*service.model.names, *service.model.adapters])
    return {"object": "list", "data": [_entry(service, name) for name in names]}


def retrieve_model(service: Service, path: Mapping[str, str]) -> Model:
    if not service.model.knows(name := path["id"]):
        raise ApiError(
            404, "model_not_found", f"The model `{name}` is not served: /v1/models lists those that are"
        )
    return _entry(service, service.model.answering(name))


def _entry(service: Service, name: str) -> Model:
    base = service.model.names[0]
    entry: Model = {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": base,
        "context_length": service.limits.max_total_tokens,
        "max_model_len": service.limits.max_total_tokens,
        "max_input_tokens": service.limits.max_input_tokens,
    }
    if name in service.model.adapters:
        entry["parent"] = base
    return entry
