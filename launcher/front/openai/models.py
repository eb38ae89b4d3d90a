"""/v1/models and /v1/models/{id}, with the keys of both OpenAI's and Anthropic's API."""

from collections.abc import Mapping

from launcher.front.core.errors import ApiError
from launcher.front.core.service import Service
from launcher.front.openai.replies import Model, ModelList


def list_models(service: Service, _: Mapping[str, str]) -> ModelList:
    names = dict.fromkeys([*service.model.names, *service.model.adapters])
    data = [_entry(service, name) for name in names]
    return {
        "object": "list",
        "data": data,
        "has_more": False,
        "first_id": data[0]["id"],
        "last_id": data[-1]["id"],
    }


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
        "type": "model",
        "display_name": name,
        "created_at": "1970-01-01T00:00:00Z",
        "lifecycle": "active",
    }
    if name in service.model.adapters:
        entry["parent"] = base
    return entry
