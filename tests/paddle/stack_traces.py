"""Paddle records in a .pdmodel where each operator was made, with the paths of that machine."""

from paddle.base.proto import framework_pb2


def drop_stack_traces(path):
    program = framework_pb2.ProgramDesc.FromString(path.read_bytes())
    for operator in program.blocks[0].ops:
        for attribute in operator.attrs:
            if attribute.name == "op_callstack":
                attribute.ClearField("strings")
    path.write_bytes(program.SerializeToString())
