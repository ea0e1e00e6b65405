"""Protobuf's text format."""

import json
import re
from collections.abc import Iterator
from typing import Any

from google.protobuf import text_format
from google.protobuf.message import Message

from batchconv.diagnostics import DiagnosticError, suggest_close_match
from batchconv.readers.tensorflow import messages_pb2 as pb

_STRING_COMMENT_OR_FIELD = re.compile(r""""(?:[^"\\\n]|\\.)*+"|'(?:[^'\\\n]|\\.)*+'|#.*|\b([A-Za-z_]\w*+)\s*+[:{<]""")
# The valid GraphDef fields that messages_pb2 omits.
_UNREAD_FIELDS = """
    version min_consumer bad_consumers experimental_debug_info original_node_names original_func_names
    experimental_type experimental_full_type type_id args gradient registered_gradients function_name gradient_func
    registered_op_type arg_attr resource_arg_unique_id control_output deprecation explanation summary description
    is_commutative is_aggregate allows_uninitialized_input is_distributed_communication type_attr number_attr
    type_list_attr handle_data is_ref default_value has_minimum minimum allowed_values resource_handle_val variant_val
    float8_val container hash_code maybe_type_name dtypes_and_shapes type_name metadata tensors debug_info files
    frames_by_id traces_by_id traces name_to_trace_id file_index line col code file_line_cols frame_id
"""


def parse_text[M: Message](data: bytes, kind: type[M]) -> M:
    try:
        text = data.decode(json.detect_encoding(data))
        if kind is pb.GraphDef:
            _check_field_names(text)
        return text_format.Merge(text, kind(), allow_unknown_field=True)
    except UnicodeDecodeError as error:
        raise DiagnosticError("the file is text, but not Unicode", "Save it as UTF-8.") from error
    except (text_format.ParseError, ValueError, RecursionError) as error:
        raise DiagnosticError(f"the file is not a valid text {kind.__name__}: {str(error)[:200]}") from error


def _check_field_names(text: str) -> None:
    """Reject unknown fields in `text`: skipping a misspelled one would silently give an attribute its default."""
    valid_names = {*_iterate_field_names(pb.DESCRIPTOR.message_types_by_name.values()), *_UNREAD_FIELDS.split()}
    for match in _STRING_COMMENT_OR_FIELD.finditer(text):
        if (name := match[1]) and name not in valid_names:
            line = text.count("\n", 0, match.start()) + 1
            hint = suggest_close_match(name, sorted(valid_names))
            raise DiagnosticError(
                f"a GraphDef has no field {name!r} (line {line})", hint if hint.startswith("Did") else ""
            )


def _iterate_field_names(messages: Any) -> Iterator[str]:
    for message in messages:
        yield from message.fields_by_name
        yield from _iterate_field_names(message.nested_types)
