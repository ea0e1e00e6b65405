"""The mapping between an op's fields and a TFLite options table, from which encoding and decoding are derived.

Schema fields have their names in the generated classes, so that this module does not import the schema.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from batchconv.ir.types import DType

type SchemaValues = Mapping[str, Any]


class FieldMapping:
    """Stores an op field unchanged in one schema field. Subclasses convert the value."""

    def __init__(self, *schema_fields: str) -> None:
        self.schema_fields = schema_fields

    def encode(self, value: Any) -> Sequence[Any]:
        """Return one value for each of `schema_fields`."""
        return (value,)

    def decode(self, values: Sequence[Any], dtypes: Mapping[int, DType]) -> Any:
        """Invert `encode`. `dtypes` maps TensorType codes to dtypes. Raise `KeyError` for an unsupported code."""
        return values[0]


class Elements(FieldMapping):
    """A tuple with one schema field for each element."""

    def encode(self, value: Any) -> Sequence[Any]:
        return tuple(value)

    def decode(self, values: Sequence[Any], dtypes: Mapping[int, DType]) -> Any:
        return tuple(values)


class Vector(FieldMapping):
    """A tuple that is stored in one vector field."""

    def encode(self, value: Any) -> Sequence[Any]:
        return (list(value),)

    def decode(self, values: Sequence[Any], dtypes: Mapping[int, DType]) -> Any:
        return tuple(values[0] or ())


class TypeCode(FieldMapping):
    """A dtype that is stored as a TensorType code. The writer converts the dtype to the code."""

    def decode(self, values: Sequence[Any], dtypes: Mapping[int, DType]) -> Any:
        return dtypes[values[0]]


class EnumCode(FieldMapping):
    """A value that is stored as its entry in `codes`."""

    def __init__(self, schema_field: str, codes: Mapping[Any, int]) -> None:
        super().__init__(schema_field)
        self.codes = codes

    def encode(self, value: Any) -> Sequence[Any]:
        return (self.codes[value],)

    def decode(self, values: Sequence[Any], dtypes: Mapping[int, DType]) -> Any:
        return {code: value for value, code in self.codes.items()}[values[0]]


class OptionsTable:
    """The options table of a builtin operator. A schema field that is not declared here has its default value.

    Args:
        name: The table's name in the schema, or "" for an operator without options.
        constants: Schema fields with a fixed value.
        subgraph_fields: The schema fields that receive the indices of the op's subgraphs.
        result_dtype_field: An op field that is not stored, because it equals the dtype of the result tensor.
        fields: The mapping of each op field. A string is short for `FieldMapping(string)`.
    """

    def __init__(
        self,
        name: str = "",
        /,
        *,
        constants: SchemaValues | None = None,
        subgraph_fields: Sequence[str] = (),
        result_dtype_field: str | None = None,
        **fields: str | FieldMapping,
    ) -> None:
        self.name = name
        self.constants = constants or {}
        self.subgraph_fields = subgraph_fields
        self.result_dtype_field = result_dtype_field
        self.fields = {key: FieldMapping(value) if isinstance(value, str) else value for key, value in fields.items()}

    def __repr__(self) -> str:
        return f"OptionsTable({self.name!r})"

    def encode_fields(self, op: object) -> dict[str, Any]:
        """Return the schema values for the fields of `op`."""
        values = dict(self.constants)
        for name, mapping in self.fields.items():
            values.update(zip(mapping.schema_fields, mapping.encode(getattr(op, name)), strict=True))
        return values

    def decode_fields(self, values: SchemaValues, result_dtype: DType, dtypes: Mapping[int, DType]) -> dict[str, Any]:
        """Return the op fields for the schema `values`. Raise `KeyError` for an unsupported enum or type code."""
        fields = {
            name: mapping.decode([values[key] for key in mapping.schema_fields], dtypes)
            for name, mapping in self.fields.items()
        }
        if self.result_dtype_field:
            fields[self.result_dtype_field] = result_dtype
        return fields


NO_OPTIONS = OptionsTable()
