"""Finding the outputs of a classifier, detector or segmenter that a label file describes."""

from flatbuffers import flexbuffers

from batchconv.builder import RemarkLog
from batchconv.diagnostics import DiagnosticError, format_names
from batchconv.ir import GetResult, Graph, Node
from batchconv.ops.detection import DetectionPostProcess
from batchconv.ops.elementwise import Cast
from batchconv.ops.opaque import get_display_name
from batchconv.ops.reduce import ArgMax
from batchconv.ops.shape import Reshape
from batchconv.writers.metadata.serialization import DETECTOR_OUTPUTS, TensorDescription

_ROLE_KEYWORDS = {"category": ("class", "categor", "label"), "score": ("score", "conf")}


def describe_outputs(graph: Graph, labels: list[str], remarks: RemarkLog) -> list[TensorDescription]:
    if roles := _find_detector_roles(graph):
        if (class_count := _read_class_count(graph)) is None:
            remarks.warn("The label count was not checked: the detector's outputs do not show its class count.")
        elif class_count != len(labels):
            raise _create_count_error(labels, f"the detector has {class_count} classes", [class_count])
        return [
            TensorDescription(role, role, label_type="value" if role == "category" else "", is_detection=True)
            for role in roles
        ]
    counts = {name: _count_classes(node) for name, node in graph.outputs.items()}
    if not (labeled_names := [name for name, count in counts.items() if count == len(labels)]):
        outputs = [
            f"output {name!r} has {count} classes ({graph.outputs[name].type})" for name, count in counts.items()
        ]
        raise _create_count_error(labels, " and ".join(outputs), list(counts.values()))
    if len(labeled_names) > 1:
        remarks.warn(f"The labels were attached to each of the outputs {format_names(labeled_names)}.")
    for name in labeled_names:
        if _find_arg_max(graph.outputs[name]):
            remarks.warn(
                f"Output {name!r} holds class indices, and MediaPipe needs scores. Select them with --outputs."
            )
    return [
        _describe_labeled_output(name, node) if name in labeled_names else TensorDescription(name)
        for name, node in graph.outputs.items()
    ]


def _create_count_error(labels: list[str], description: str, class_counts: list[object]) -> DiagnosticError:
    hint = "Give one label per line, in the order of the classes."
    if "" in labels:
        hint = f"Line {labels.index('') + 1} is blank, and counts as a label."
    elif len(labels) - 1 in class_counts:
        hint = f"If the first line, {labels[0]!r}, is a header or a background class, remove it."
    elif len(labels) + 1 in class_counts:
        hint = "If class 0 is the background, add a first line for it."
    return DiagnosticError(f"the file has {len(labels)} labels, but {description}", hint)


def _is_detection_op(node: Node) -> bool:
    return get_display_name(node.op) == DetectionPostProcess.name  # opaque in a .tflite source


def _read_class_count(graph: Graph) -> int | None:
    for node in filter(_is_detection_op, graph):
        try:
            return int(flexbuffers.Loads(node.op.encode().custom_options)["num_classes"])
        except (LookupError, TypeError, ValueError) as error:
            raise DiagnosticError(f"the options of {DetectionPostProcess.name} have no num_classes") from error
    return None


def _find_arg_max(node: Node) -> Node | None:
    """Return the ARG_MAX whose class indices are the values of the output `node`."""
    while isinstance(node.op, Cast | Reshape):
        node = node.inputs[0]
    return node if isinstance(node.op, ArgMax) and node.inputs[1].is_constant else None


def _count_classes(node: Node) -> object:
    if arg_max := _find_arg_max(node):
        scores, axis = arg_max.inputs
        return scores.shape[axis.require_int("axis")]
    return node.shape[-1] if node.shape else 1


def _describe_labeled_output(name: str, node: Node) -> TensorDescription:
    if _find_arg_max(node):
        return TensorDescription(name, "features", label_type="value")
    is_mask = node.rank == 4 and tuple(node.shape[1:3]) != (1, 1)
    return TensorDescription(name, "mask" if is_mask else "features", label_type="axis")


def _find_detector_roles(graph: Graph) -> list[str] | None:
    """Return the role of each output, if the outputs are the four of a detector."""
    roles = [_find_role(name, node) for name, node in graph.outputs.items()]
    if sorted(roles) == sorted(DETECTOR_OUTPUTS):
        return roles
    if len(roles) == len(DETECTOR_OUTPUTS) and "location" in roles and "number of detections" in roles:
        raise DiagnosticError(
            f"the detector's outputs {format_names(list(graph.outputs))} do not identify its classes and its scores",
            "Export the model with 'classes' and 'scores' in the names of those outputs.",
        )
    return None


def _find_role(name: str, node: Node) -> str:
    producer = node
    while len(producer.inputs) == 1:  # through conversions, such as QUANTIZE
        if isinstance(producer.op, GetResult) and _is_detection_op(producer.inputs[0]):
            return DETECTOR_OUTPUTS[producer.op.index]
        producer = producer.inputs[0]
    if node.rank == 3 and node.shape[-1] == 4:
        return "location"
    if node.rank == 1:
        return "number of detections"
    roles = [role for role, keywords in _ROLE_KEYWORDS.items() if any(x in name.lower() for x in keywords)]
    return roles[-1] if roles and node.rank == 2 else ""
