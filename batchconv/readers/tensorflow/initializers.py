"""Running the init ops of a model, which fill tables and the variables that are not in the checkpoint."""

from batchconv.builder import Context
from batchconv.ir.types import STRING
from batchconv.readers.tensorflow.body import parse_ref
from batchconv.readers.tensorflow.graph_importer import GraphImporter
from batchconv.readers.tensorflow.program import Program
from batchconv.readers.tensorflow.resources import Resources
from batchconv.readers.tensorflow.schedule import TABLE_INITIALIZERS
from batchconv.readers.tensorflow.values import Variable


def initialize_resources(program: Program, context: Context) -> Resources:
    """Run the init ops of `program`. A failure is stored as the resource's value, and reported only if that is used."""
    resources, body = Resources(program), program.body
    roots = [parse_ref(name)[0] for name in program.init_ops]
    if any(op.startswith(TABLE_INITIALIZERS) for op in body.ops):  # a GraphDef does not list its init ops
        roots += [name for name, node in body.nodes.items() if node.op.startswith(TABLE_INITIALIZERS)]
    _run_initializers(program, context, resources, roots)
    return resources


def initialize_state(program: Program, context: Context, resources: Resources, variable: Variable) -> None:
    """Run the initializer of the written `variable` if it has no saved value. Read-only variables never use one."""
    initializer = f"{variable.name}/Assign"
    if not resources.has_value(variable) and initializer in program.body.nodes:
        _run_initializers(program, context, resources, [initializer])
        context.remarks.warn(f"The variable {variable.name!r} has no saved value, so it starts from its initializer.")


def _run_initializers(program: Program, context: Context, resources: Resources, roots: list[str]) -> None:
    if not roots:
        return
    scratch = Resources(program)  # initializer writes do not make a variable stateful
    scratch.tables = resources.tables
    graph_importer = GraphImporter(program, context, scratch)
    paths = {
        parse_ref(tensor): graph_importer.b.const(path.encode(), STRING) for tensor, path in program.assets.items()
    }
    graph_importer.run(program.body, paths, [], roots)
    resources.initialized.update(graph_importer.state)
