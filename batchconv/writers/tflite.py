"""The TFLite writer. It writes the FlatBuffer tables, then streams the aligned constant buffers."""

import struct
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from batchconv.diagnostics import ConversionError, DiagnosticError
from batchconv.ir import Builtin, DType, Graph, Model, Node, Op, QuantizationParameters, SymbolicDim, TensorType
from batchconv.ir.types import get_dtype_name
from batchconv.targets import LITERT, Target
from batchconv.targets.litert.releases import OFFSET_BUFFERS, OLDEST, Release, get_operand_release, get_version_release
from batchconv.writers import flatbuffer_packing
from batchconv.writers.buffers import Buffers
from batchconv.writers.listing import Listing
from gpu_kernels import Device

if TYPE_CHECKING:  # only targets with an arena import this module
    from batchconv.memory.arena import MemoryPlan

INLINE_LIMIT = 2**31 - 2**20  # a FlatBuffer is limited to 2 GiB; larger files refer to their buffers by offset and size


class WrittenModel(NamedTuple):
    tensors: dict[str, dict[Node, int]]  # for each signature, every node's tensor index
    versions: dict[str, int]  # of each operator code
    operators: dict[str, int]  # the operator count by code
    min_runtime: Release
    subgraphs: dict[Graph, tuple[int, dict[Node, int]]]  # for each nested graph, its index and its tensor indices
    memory_plan: "MemoryPlan | None" = None  # for a target with an arena


def write_tflite(model: Model, path: Path, device: Device, target: Target = LITERT) -> WrittenModel:
    memory_plan = None
    if target.has_arena:
        from batchconv.memory.arena import MemoryPlan

        memory_plan = MemoryPlan(model)
    writer = _Writer(target, memory_plan)
    tables = writer.build_tables(model)
    if not writer.inline and not target.supports_offset_buffers:
        raise DiagnosticError(
            f"a file of over 2 GiB needs runtime {OFFSET_BUFFERS}", "Pass --quantize, or raise --target-runtime."
        )
    with path.open("wb") as file:
        file.write(tables)
        writer.buffers.write(file, writer.positions, device)
        if model.associated_files:
            _append_zip(file, model.associated_files)
    return WrittenModel(
        writer.tensors,
        writer.versions,
        dict(writer.operators),
        writer.min_runtime,
        writer.subgraph_tensors,
        memory_plan,
    )


def _append_zip(file: BinaryIO, members: Mapping[str, bytes]) -> None:
    """Append `members` as an uncompressed ZIP archive, since the Task libraries memory-map each member."""
    import zipfile

    file.seek(0, 2)
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in members.items():
            member = zipfile.ZipInfo(name)
            member.external_attr = 0o644 << 16
            archive.writestr(member, data)


@cache
def get_tensor_type_code(dtype: DType) -> int:
    code: int = getattr(schema.TensorType, get_dtype_name(dtype).upper())
    return code


class _Encoding(NamedTuple):
    code: str
    code_index: int
    options_type: int  # the schema has two unions of options, and the table is in at most one
    options: int
    options_2_type: int
    options_2: int
    custom_options: int


class _Writer:
    """The keys of the columns are slots of the schema's tables, and the comments give their names."""

    def __init__(self, target: Target, memory_plan: "MemoryPlan | None" = None) -> None:
        self._target, self._memory_plan = target, memory_plan
        self.buffers = Buffers()
        self.positions: list[int] = []
        self.inline = True
        self.tensors: dict[str, dict[Node, int]] = {}
        self.subgraph_tensors: dict[Graph, tuple[int, dict[Node, int]]] = {}
        self.versions: dict[str, int] = {}
        self.operators = Counter[str]()
        self.min_runtime = OLDEST
        self._builder = flatbuffers.Builder(1 << 16)
        self._types: dict[TensorType, tuple[int, int, int, int, int]] = {}
        self._encodings: dict[Op, _Encoding] = {}
        self._codes: dict[str, tuple[int, bool]] = {}  # code -> its index, and whether it is custom
        self._subgraphs: list[tuple[str, Graph]] = []

    def build_tables(self, model: Model) -> bytearray:
        builder = self._builder
        self._subgraphs += model.signatures.items()
        subgraphs, signatures, layouts, plan = [], [], [], self._memory_plan
        for index, (name, graph) in enumerate(self._subgraphs):  # grows as nested graphs are encoded
            listing = Listing(graph, self.buffers, plan.get_order(graph) if plan else None)
            layouts.append((graph, listing.indices, len(listing.types)))
            subgraphs.append(self._pack_subgraph(name, graph, listing))
            if index < len(model.signatures):
                self.tensors[name] = listing.indices
                signatures.append(self._pack_signature(name, index, graph, listing.indices))
            else:
                self.subgraph_tensors[graph] = index, listing.indices
        metadata = [(name, self.buffers.add(data)) for name, data in model.metadata.items()]
        if plan:
            metadata.append((plan.METADATA_NAME, self.buffers.add(plan.encode_offsets(layouts))))
        codes = self._pack_operator_codes()
        size = sum(self.buffers.get_sizes()) + builder.Offset() + 64 * len(self.buffers.contents)
        self.inline = inline = size < INLINE_LIMIT
        self._require_release(OLDEST if inline else OFFSET_BUFFERS)
        metadata.append(("min_runtime_version", self.buffers.add(str(self.min_runtime).encode().ljust(16, b"\0"))))
        buffers = self._pack_buffer_tables(inline)
        fields = {
            1: self._pack_vector(codes),  # operator_codes
            2: self._pack_vector(subgraphs),  # subgraphs
            3: self._pack_string("batchconv"),  # description
            4: self._pack_vector(buffers),  # buffers
            6: self._pack_named_indices(metadata),  # metadata
            7: self._pack_vector(signatures),  # signature_defs
        }
        builder.Finish(flatbuffer_packing.pack_table(builder, {0: 3}, fields), b"TFL3")  # version
        tables: bytearray = builder.Bytes[builder.head :]
        self.positions = self.buffers.compute_positions(len(tables))
        for table, position in zip(buffers[1:], self.positions[1:]):
            field = len(tables) - table + 4
            if inline:  # the forward distance to the length word
                struct.pack_into("<I", tables, field, position - 4 - field)
            else:
                vtable = field - 4 - struct.unpack_from("<i", tables, field - 4)[0]
                struct.pack_into("<Q", tables, field - 4 + struct.unpack_from("<H", tables, vtable + 6)[0], position)
        return tables

    def _require_release(self, release: Release) -> None:
        self.min_runtime = max(self.min_runtime, release)

    def _pack_buffer_tables(self, inline: bool) -> list[int]:
        """Write the Buffer tables with placeholder data positions, since those depend on the total size of the
        tables.
        """
        empty, sizes = flatbuffer_packing.pack_table(self._builder, {}, {}), self.buffers.get_sizes()[1:]
        if not inline:
            return [empty, *(self._pack(schema.BufferT(offset=1, size=size)) for size in sizes)]
        return [empty, *flatbuffer_packing.pack_tables(self._builder, len(sizes), {0: [1] * len(sizes)}, {})]  # data

    def _pack_subgraph(self, name: str, graph: Graph, listing: Listing) -> int:
        interface_indices = [
            [listing.indices[node] for node in side.values()] for side in (graph.inputs, graph.outputs)
        ]
        inputs, outputs = flatbuffer_packing.pack_int_vectors(self._builder, interface_indices)
        tensors, operators = (
            self._pack_vector(self._pack_tensors(listing)),
            self._pack_vector(self._pack_operators(listing)),
        )
        return flatbuffer_packing.pack_table(
            self._builder, {}, {0: tensors, 1: inputs, 2: outputs, 3: operators, 4: self._pack_string(name)}
        )

    def _pack_tensors(self, listing: Listing) -> Sequence[int]:
        if not (count := len(listing.types)):
            return []
        type_encodings = [self._types.get(type) or self._add_type(type) for type in listing.types]
        codes, ranked, shapes, signatures, quantizations = map(list, zip(*type_encodings))
        for index, type in enumerate(listing.types):
            if type.quant and type.quant.block_size:
                details = schema.BlockwiseQuantizationT(index + 1, -1, type.quant.block_size)
                kind = schema.QuantizationDetails.BlockwiseQuantization
                quantizations[index] = self._pack(schema.QuantizationParametersT(detailsType=kind, details=details))
        variables = [index in listing.variables for index in range(count)] if listing.variables else []
        numbers = {1: codes, 2: listing.buffers, 5: variables, 8: ranked}  # type, buffer, is_variable, has_rank
        # shape, name, quantization, shape_signature
        offsets = {0: shapes, 3: self._pack_strings(listing.names), 4: quantizations, 7: signatures}
        return flatbuffer_packing.pack_tables(self._builder, count, numbers, offsets)

    def _add_type(self, type: TensorType) -> tuple[int, int, int, int, int]:
        declared = [-1 if isinstance(dim, SymbolicDim) else dim for dim in type.shape]
        vectors = [list(map(abs, declared)), declared] if -1 in declared else [declared]
        shape, signature, *_ = *flatbuffer_packing.pack_int_vectors(self._builder, vectors), 0
        quantization = self._pack_quantization(type.quant) if type.quant else 0
        self._types[type] = (get_tensor_type_code(type.dtype), type.ranked, shape, signature, quantization)
        return self._types[type]

    def _pack_quantization(self, quant: QuantizationParameters) -> int:
        table = schema.QuantizationParametersT(quantizedDimension=quant.axis)
        table.scale, table.zeroPoint = np.array(quant.scales, np.float32), np.array(quant.zero_points, np.int64)
        if quant.range:
            table.min, table.max = [quant.range[0]], [quant.range[1]]
        return self._pack(table)

    def _pack_operators(self, listing: Listing) -> Sequence[int]:
        if not (nodes := listing.operators):
            return []
        builder, encodings = self._builder, [self._encodings.get(node.op) or self._add_encoding(node) for node in nodes]
        codes, indices, options_types, options, options_2_types, options_2, custom_options = zip(*encodings)
        self.operators.update(codes)
        for code, version in {(code, self._target.get_version(node)) for code, node in zip(codes, nodes)}:
            self.versions[code] = max(self.versions.get(code, 1), version)
        self._require_release(max(map(get_operand_release, nodes)))
        intermediates = dict(
            zip(listing.intermediates, flatbuffer_packing.pack_int_vectors(builder, listing.intermediates.values()))
        )
        offsets = {
            1: flatbuffer_packing.pack_int_vectors(builder, listing.inputs),
            2: flatbuffer_packing.pack_int_vectors(builder, listing.outputs),
            4: options,
            5: custom_options,
            8: [intermediates.get(node, 0) for node in nodes] if intermediates else [],  # intermediates
            12: options_2,
        }
        return flatbuffer_packing.pack_tables(
            builder, len(nodes), {0: indices, 3: options_types, 11: options_2_types}, offsets
        )

    def _add_encoding(self, node: Node) -> _Encoding:
        builtin = node.op.encode()
        custom = builtin.custom_options
        index, was_custom = self._codes.setdefault(builtin.code, (len(self._codes), custom is not None))
        try:
            if was_custom != (custom is not None):
                raise DiagnosticError(f"a custom operator has the name of the builtin {builtin.code}")
            options = self._pack_options(builtin, node.op.subgraphs) if builtin.table else 0
        except DiagnosticError as error:
            raise ConversionError([error.to_problem(node.origin)]) from error
        options_type, options_2_type = (
            getattr(union, builtin.table, 0) for union in (schema.BuiltinOptions, schema.BuiltinOptions2)
        )
        blob = flatbuffer_packing.pack_strings(self._builder, [custom])[0] if custom else 0
        encoding = _Encoding(
            builtin.code,
            index,
            options_type,
            options_type and options,
            options_2_type,
            options_2_type and options,
            blob,
        )
        self._encodings[node.op] = encoding
        return encoding

    def _pack_options(self, builtin: Builtin, subgraphs: Iterable[Graph]) -> int:
        fields = {key: get_tensor_type_code(v) if isinstance(v, np.dtype) else v for key, v in builtin.fields.items()}
        for key, subgraph in zip(builtin.subgraph_fields, subgraphs, strict=True):
            fields[key] = len(self._subgraphs)
            self._subgraphs.append((f"{builtin.code.lower()}_{fields[key]}", subgraph))
        table = getattr(schema, builtin.table + "T")(**fields)
        try:
            return self._pack(table)
        except (TypeError, OverflowError, struct.error) as error:  # each signals a value that is out of range
            raise DiagnosticError(
                f"an attribute is out of range for TFLite's {builtin.code} options ({error})"
            ) from error

    def _pack_operator_codes(self) -> Sequence[int]:
        numbers, names, versions = [], [], [self.versions[code] for code in self._codes]
        for (code, (_, custom)), version in zip(self._codes.items(), versions):
            numbers.append(getattr(schema.BuiltinOperator, "CUSTOM" if custom else code))
            names.append(self._pack_string(code) if custom else 0)
            self._require_release(OLDEST if custom else get_version_release(code, version))
        # deprecated_builtin_code, version, builtin_code; custom_code
        columns = {0: [min(number, 127) for number in numbers], 2: versions, 3: numbers}
        return flatbuffer_packing.pack_tables(self._builder, len(numbers), columns, {1: names})

    def _pack_signature(self, key: str, index: int, graph: Graph, tensors: Mapping[Node, int]) -> int:
        inputs, outputs = (
            self._pack_named_indices([(name, tensors[node]) for name, node in side.items()])
            for side in (graph.inputs, graph.outputs)
        )
        # subgraph_index
        return flatbuffer_packing.pack_table(
            self._builder, {4: index}, {0: inputs, 1: outputs, 2: self._pack_string(key)}
        )

    def _pack_named_indices(self, pairs: Sequence[tuple[str, int]]) -> int:
        """Write a vector of TensorMap or Metadata tables, which have the same layout."""
        names, numbers = self._pack_strings(name for name, _ in pairs), [number for _, number in pairs]
        return self._pack_vector(flatbuffer_packing.pack_tables(self._builder, len(pairs), {1: numbers}, {0: names}))

    def _pack_vector(self, offsets: Sequence[int]) -> int:
        return flatbuffer_packing.pack_offset_vector(self._builder, offsets)

    def _pack_strings(self, texts: Iterable[str]) -> list[int]:
        return flatbuffer_packing.pack_strings(self._builder, [text.encode(errors="replace") for text in texts])

    def _pack_string(self, text: str) -> int:
        return self._pack_strings([text])[0]

    def _pack(self, table: Any) -> int:
        offset: int = table.Pack(self._builder)
        self._builder.Prep(4, 0)  # a new vtable can leave the builder aligned to two
        return offset
