"""Refuses a whole request in the schema of its reply, served or not, so that its client can read why."""

from typing import Any

from plait.wire.kafka import schemas
from plait.wire.kafka.codes import Refusal, message_of

# What schemas call the fields by which a client matches the parts of a reply with those of its request.
_ALIKE = (("name", "topic", "topic_name"), ("partition_index", "partition", "partition_id", "index"))
_CODE_FIELDS = ("error_code", "partition_error_code")
_SYNONYMS = {name: names for names in _ALIKE for name in names}


def refusal(key: int, version: int, correlation: int, frame: memoryview, why: Refusal) -> bytes | None:
    """None if the schema is unknown, or has no place for the error, or the client expects no reply."""
    if not (known := schemas.find(key, version)):
        return None
    request, reply = known
    asked, _ = schemas.read_fields(request, version, frame)
    fields = _refusing(reply._struct, version, asked, why)
    if fields is None or asked.get("acks") == 0:
        return None
    return schemas.frame_reply(reply, version, correlation, fields)


def _refusing(struct: Any, version: int, asked: Any, why: Refusal) -> dict[str, Any] | None:
    """The fields that refuse this part of a request. Without a code of its own, it refuses each item."""
    fields = {field.name: field for field in struct.untagged_fields(version)}
    if isinstance(asked, dict):
        given = {name: value for name, value in asked.items() if not isinstance(value, list | dict | None)}
        items = next((value for value in asked.values() if isinstance(value, list)), [])
    else:  # a bare name or number
        kinds = ("string",) if isinstance(asked, str) else ("int32",)
        given, items = {next((n for n, f in fields.items() if f.type_str in kinds), ""): asked}, []
    values = {
        name: given[alike] for name in fields for alike in _SYNONYMS.get(name, (name,)) if alike in given
    }
    if "error_message" in fields:
        values["error_message"] = message_of(why)
    if code := next((name for name in _CODE_FIELDS if name in fields), None):
        return values | {code: why.code}
    if not (items and (array := next((f for f in fields.values() if f.is_struct_array()), None))):
        return None
    parts = [part for item in items if (part := _refusing(array, version, item, why))]
    return values | {array.name: [array.data_class(version=version, **p) for p in parts]} if parts else None
