import json

from prospect.settings import merge_mappings


def edit_model(checkpoint, **model_fields):
    """Merge `model_fields` into the model in the `prospect.json` of `checkpoint`."""
    path = checkpoint / "prospect.json"
    path.write_text(json.dumps(merge_mappings(json.loads(path.read_text()), {"model": model_fields})))


def get_licences(result):
    """Return the licence of each component, by name, in the JSON result of `prospect publish`."""
    return {component["name"]: component["licence"] for component in result["licences"]}
