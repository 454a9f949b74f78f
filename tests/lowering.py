"""Reads the program that JAX lowers for CUDA, which needs no GPU."""


def operations_for_cuda(traced):
    """Each loop, open loop, cond and SVD, with the loops and conds that it is inside."""
    module = traced.lower(lowering_platforms=("cuda",)).compiler_ir()
    functions = {each.attributes["sym_name"].value: each for each in module.body.operations}

    def walk(parent, inside):
        for operation in _children(parent):
            kind = _kind(operation)
            if kind:
                yield kind, inside
            if operation.operation.name == "func.call":
                yield from walk(functions[operation.attributes["callee"].value], inside)
            else:
                yield from walk(operation, (*inside, kind) if kind else inside)

    return set(walk(functions["main"], ()))


def _children(operation):
    return [each for region in operation.regions for block in region.blocks for each in block.operations]


def _kind(operation):
    match operation.operation.name:
        case "stablehlo.while":
            return "loop" if _counts_to_a_constant(operation) else "open loop"
        case "stablehlo.case" | "stablehlo.if":
            return "cond"
        case "stablehlo.custom_call" if "svd" in operation.attributes["call_target_name"].value:
            return "svd"
    return None


def _counts_to_a_constant(loop):
    test = list(loop.regions[0].blocks[0].operations)
    names = [each.operation.name.removeprefix("stablehlo.") for each in test]
    return names == ["constant", "compare", "return"] and str(test[0].result.type) in (
        "tensor<i32>",
        "tensor<i64>",
    )
